-- case: a scatter with an offset, and writes on several shards
select 1 from item limit 3, 7
select id, size from item where id in (1, 4, 99) or id = 6
select found_rows()
update item set qty = 3 where qty < 8
select row_count()
delete from item where id in (2, 4)
insert into item (id, qty) values (1, 5), (4, 5), (6, 5), (50, 5) on duplicate key update qty = values(qty)
insert ignore into item (id) values (1), (2), (6), (51)
replace into item (id) values (3), (6), (52)
select id, qty from item
-- case: a statement that fails on one shard changes none, inside a transaction too
insert into item (id) values (20), (21), (22), (23), (24), (25), (4) -- fails
begin
update item set qty = 77 where id = 1
insert into item (id) values (20), (21), (22), (23), (24), (25), (4) -- fails
commit
select id, qty from item
-- case: generated ids follow explicit ones, and only they move LAST_INSERT_ID
insert into note (body) values ('a'), ('b'), ('c'), ('d')
insert into note values (100, 'e')
select last_insert_id()
insert into note set body = 'f'
insert into note values (0, 'g')
insert into note values ()
insert into note values (200 + 1, 'h')
insert into note values (default, 'i')
update item set qty = last_insert_id(42) where id = 4
select last_insert_id(), @@last_insert_id
select * from note
-- case: variables of every type reach every shard
set @i = -1, @u = 18446744073709551615, @f = 1e-3, @b = x'00ff', @t = _latin1 x'e9' collate latin1_bin, @z = null
select tag into @tag from item where id = 4
select @i, @u, @f, hex(@b), collation(@t), @t, @z, @tag, id from item where id in (1, 4)
-- case: SQL-level PREPARE
prepare s from 'select tag, ? from item where id = ?'
set @k = 4, @x = 'x', @sql = 'insert into item (id) values (?), (?)', @a = 21, @b = 22
execute s using @x, @k
execute s using @x -- fails
prepare s from @sql
execute s using @a, @b
deallocate prepare s
execute s -- fails
select id from item
-- case: routines that touch no sharded table
create procedure p(in a int, out b int) begin set b = a * 2, @seen = a; select a; select b; end
call p(4, @out)
select @out, @seen, id from item where id in (1, 4)
drop procedure p
-- case: DDL, BEGIN and autocommit all commit what is open
begin
update item set qty = 1 where id in (1, 4)
create tabel x -- fails
rollback
set autocommit = 0
update item set qty = 2 where id in (2, 6)
set autocommit = 1
begin
update item set qty = 3 where id in (3, 7)
create index by_qty on item (qty)
rollback
select id, qty from item
-- case: table locks and read-only transactions
lock tables item write
update item set qty = 9 -- warns
select * from sale where sale_id = 101 -- fails
unlock tables
start transaction read only, with consistent snapshot
delete from item where id = 4 -- fails
commit
set transaction read only
delete from item where id = 4 -- fails
delete from item where id = 4 -- fails
select qty from item where id = 4
delete from item where id = 4
-- case: a fixed clock, and the running one again
set timestamp = 1000000000
select unix_timestamp(), id from item where id in (1, 4)
set timestamp = default
select unix_timestamp() > 1000000000, id from item where id in (1, 4)
-- case: the schema looks like one database's
show tables
describe account
select table_name, column_name from information_schema.columns where table_schema = database() and table_name = 'note'
-- case: a chained commit releases table locks
lock tables item write
commit and chain
update item set qty = 50
select count(*) from sale
unlock tables
rollback
select id, qty from item
-- case: a refused write leaves the next transaction read-only
set transaction read only
update item set qty = 50 -- fails
update item set qty = 50 -- fails
rollback and chain
update item set qty = 50 -- fails
rollback
select id, qty from item
-- case: a setting that is NULL is saved and restored
set @old = @@innodb_ft_user_stopword_table
set innodb_ft_user_stopword_table = @old
select id, @@innodb_ft_user_stopword_table from item
-- case: a quoted name after a scope
set @@session.`wait_timeout` := 500, @@session.`session_track_system_variables` = 'time_zone'
select id, @@wait_timeout, @@session.`session_track_system_variables` from item
set session_track_system_variables = 'time_zone,time_zone' -- fails
-- case: a prepared statement stays in its database
prepare counting from 'select count(*), database() from item'
use information_schema
execute counting
select database()
