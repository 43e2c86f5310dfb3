-- case: a table without a primary key
create table trail (at int, line varchar(40))
insert into trail values (1, 'a'), (2, 'b')
select * from trail order by at
update trail set at = at + 3 order by at desc limit 1
delete from trail where line = 'a' limit 1
select * from trail
truncate trail
select count(*) from trail
-- case: primary keys that cannot place a row
create table probe (depth double primary key, v int)
insert into probe values (1.5, 1)
select * from probe
insert into probe values (1.50, 2) -- fails
create table flags (mask bit(4) primary key, choice set('a','b'), unique (choice))
insert into flags values (1, 'a'), (4, 'b')
replace into flags values (6, 'a')
select mask + 0, choice from flags order by mask
create table doubled (a int, b int as (a * 2) stored, primary key (b))
insert into doubled (a) values (1), (2), (3)
update doubled set a = a + 10
select * from doubled order by a
create table stamped (at timestamp default '2020-01-01' on update current_timestamp primary key, v int)
insert into stamped (v) values (1)
select v from stamped
-- case: a table gets its key later
create table later (v int)
insert into later values (7), (7), (8)
alter table later add unique (v) -- fails
create unique index once on later (v) -- fails
alter table later add id int auto_increment primary key first
insert into later (v) values (9)
select last_insert_id(), later.* from later order by id
show create table later
alter table later modify id varchar(9)
alter table later modify v tinyint not null check (v > 7) -- fails
select * from later order by id
analyze table later
create table keyed (id int primary key, v int)
insert into keyed select * from later
rename table later to former, keyed to later
select * from later where id = 4
select * from former order by id
-- case: unique and foreign keys between whole tables
alter vschema add whole table w_author
alter vschema add whole table w_book
create table w_author (id int auto_increment primary key, mail varchar(20) unique)
create table w_book (id int auto_increment primary key, author int, foreign key (author) references w_author (id) on delete cascade on update cascade)
insert into w_author (mail) values ('a'), ('b'), ('c'), ('d')
insert into w_author (mail) values ('A') -- fails
insert into w_author (mail) values ('b') on duplicate key update id = last_insert_id(id)
select last_insert_id()
insert ignore into w_author (mail) values ('c'), ('e')
select last_insert_id()
insert into w_book (author) select id from w_author order by id
insert into w_book (author) values (99) -- fails
update w_author set id = id + 100 where mail < 'c'
delete from w_author where mail = 'c'
select * from w_book order by id
select a.mail, count(*) from w_author a join w_book b on b.author = a.id group by a.id order by a.id
drop table w_book
-- case: routines and triggers over whole tables
alter vschema add whole table w_stock
alter vschema add reference table w_rate
create table w_stock (id int auto_increment primary key, n int)
create table audit (seq int auto_increment unique, line varchar(30))
create table w_rate (id int primary key, factor int)
insert into w_rate values (1, 10)
create trigger noted after update on w_stock for each row insert into audit (line) values (concat(old.n, '>', new.n))
create trigger capped before insert on w_stock for each row set new.n = least(new.n, (select count(*) from audit) + 5)
create procedure restock(by_n int, out total int) begin insert into w_stock (n) values (by_n); update w_stock set n = n + 1; select sum(n) into total from w_stock; select * from audit order by seq; end
create function worth() returns int reads sql data return (select sum(n) * factor from w_stock, w_rate group by factor)
insert into w_stock (n) values (9)
call restock(2, @total)
select @total, last_insert_id(), worth()
set @worth = worth()
select @worth, id, worth() - n, factor from w_stock join (select factor from w_rate) r order by id
begin
call restock(3, @total)
rollback
select * from audit order by seq
create view rich as select id, n, worth() w from w_stock where n > 3
select * from rich order by id
update rich set n = 4
select * from audit order by seq
drop procedure restock
drop function worth
-- case: whole and sharded tables in one statement
create table part (id int primary key, v int)
insert into part values (1, 10), (2, 20), (4, 40), (6, 60)
create table note (seq int auto_increment unique, part int, line varchar(9))
create table echo (part int)
create trigger echoed after insert on note for each row insert into echo values (new.part)
insert into note (part, line) select id, 'x' from part order by id
select last_insert_id()
select n.seq, p.v from note n join part p on p.id = n.part order by 1
update part join note on note.part = part.id set v = v + seq
update note join part on note.part = part.id set line = v
insert into part select part + 100, seq from note
delete from part where id in (select part from echo where part > 2)
select * from part order by id
select * from note order by seq
create temporary table mine (part int)
insert into mine select part from echo
select count(*) from mine join note using (part)
create view both_kinds as select line, v from note join part on part.id = note.part
select * from both_kinds order by v
-- case: CREATE TABLE AS SELECT
create table fruit (id int primary key, kg int not null default 3, name varchar(9) collate utf8mb4_bin comment 'kind')
insert into fruit values (1, 3, 'fig'), (4, 5, 'pear'), (6, 5, null)
create table heavy (primary key (id)) as select id, kg from fruit where kg > 2
select * from heavy order by id
select kg from heavy where id = 4
show create table heavy
create table everything select * from fruit
show create table everything
select * from everything order by id
create table sums (extra int default 7, kg bigint) engine = innodb select count(*) n, kg, max(name), avg(id) mean from fruit group by kg
show create table sums
select * from sums order by kg
create table joined (select a.id, b.name from fruit a left join fruit b on b.id = a.id + 3)
show create table joined
select * from joined order by id
create table united as select id from fruit union select kg from fruit order by 1 desc limit 3
show create table united
select * from united order by id
create table first_two as select * from fruit order by id limit 2
show create table first_two
select * from first_two order by id
create table counted as with c as (select kg from fruit) select sum(kg) s from c
select * from counted
create table same table heavy
select * from same order by id
create table constant select 1 a, 'x' b, null c
show create table constant
select * from constant
create table parted (id int primary key) partition by hash (id) select id from fruit
select * from parted order by id
create table numbered (n int auto_increment primary key) select name from fruit order by id
select last_insert_id(), numbered.* from numbered order by n
-- case: CREATE TABLE AS SELECT that fails or skips
create table fruit (id int primary key, kg int)
insert into fruit values (1, 3), (4, 5), (6, 5)
create table clash (primary key (kg)) select kg from fruit -- fails
select * from clash -- fails
create table narrow (kg tinyint) select kg * 100 kg from fruit where id = 4 -- fails
create table narrow select nothing from fruit -- fails
create table narrow select id, id from fruit -- fails
create table narrow select from fruit -- fails
show tables
create table clash (primary key (kg)) ignore as select kg, id from fruit order by id
select * from clash order by kg
create table latest (primary key (kg)) replace select kg, id from fruit order by id
select * from latest order by kg
create table clash select 9 kg, 9 id -- fails
create table if not exists clash select 9 kg, 9 id
select * from clash order by kg
create table if not exists fresh select kg from fruit
select * from fresh order by kg
set autocommit = 0
create table kept (primary key (id)) select * from fruit
rollback
select * from kept order by id
set autocommit = 1
