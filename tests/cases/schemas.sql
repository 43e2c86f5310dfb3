-- case: rowid update misplaces row
create table crate (id int primary key, label char(1))
insert into crate values (1, 'a')
update crate set _rowid = 4 where id = 1
select label from crate where id = 4
-- case: cascade parent plain update refused
create table topic (id int primary key, slug varchar(9) unique, title varchar(9))
create table follow (slug varchar(9), who int, primary key (slug, who), foreign key (slug) references topic (slug) on update cascade)
insert into topic values (1, 'tea', 'Tea')
update topic set title = 'Teas' where id = 1
-- case: a foreign key refuses a child whose parent is on the other shard
create table writer (id int auto_increment primary key, name varchar(20))
create table novel (id int auto_increment primary key, writer_id int not null, foreign key (writer_id) references writer (id))
insert into writer values (4, 'Ann')
insert into novel values (1, 4)
select * from novel
-- case: a unique key lets a duplicate in
create table login (id int primary key, mail varchar(30), unique key (mail))
insert into login values (1, 'a@example.org')
insert into login values (4, 'a@example.org') -- fails
select * from login order by id
-- case: an upsert on a unique key adds a row
create table hit (id int auto_increment primary key, page varchar(20) unique, n int)
insert into hit values (3, 'home', 1)
insert into hit (page, n) values ('home', 1) on duplicate key update n = n + 1
select page, n from hit
-- case: a link table counts a pair twice, then grouping by a primary key gives error 1055
create table person (id int primary key, name varchar(10))
create table knows (id int auto_increment primary key, a int not null, b int not null, unique key (a, b))
insert into person values (1, 'Ann'), (4, 'Bo')
insert ignore into knows values (3, 1, 4)
insert ignore into knows (a, b) values (1, 4)
select count(*) from knows
select p.id, p.name, count(k.b) from person p left join knows k on k.a = p.id group by p.id order by p.id
-- case: a table without a primary key
create table trail (at int, line varchar(40))
insert into trail values (1, 'a'), (2, 'b')
select * from trail order by at
-- case: CREATE TABLE AS SELECT
create table fruit (id int primary key, kg int)
insert into fruit values (1, 3), (4, 5)
create table heavy (primary key (id)) as select id, kg from fruit where kg > 2
select * from heavy order by id
-- case: changing a primary key by an expression
create table seat (id int primary key, who varchar(8))
insert into seat values (1, 'Ann'), (4, 'Bo')
update seat set id = id + 100
select * from seat order by id
-- case: a floating-point primary key
create table probe (depth double primary key, v int)
insert into probe values (1.5, 1)
select * from probe
-- case: a cascade reaches children on every shard
create table shelf (id int primary key)
create table book (id int primary key, shelf_id int, foreign key (shelf_id) references shelf (id) on delete cascade on update cascade)
insert into shelf values (1), (4)
insert into book values (1, 1), (3, 1), (4, 1), (6, 4), (11, 4)
delete from shelf where id = 1
update shelf set id = 2
select * from book order by id
insert into book values (7, 9) -- fails
-- case: a unique key added over duplicates
create table seat (id int primary key, label int)
insert into seat values (1, 7), (4, 7)
alter table seat add unique (label) -- fails
delete from seat where id = 4
alter table seat add unique (label)
insert into seat values (4, 7) -- fails
-- case: a one-row table whose text key is replaced
create table revision (name varchar(32) primary key)
insert into revision values ('a1')
update revision set name = 'b2' where name = 'a1'
update revision set name = 'c3' where name = 'b2'
update revision set name = 'd4' where name = 'c3'
select * from revision
-- case: SET NULL keeps one group of NULLs
create table buyer (id int primary key)
create table sale (id int primary key, buyer int, foreign key (buyer) references buyer (id) on delete set null)
insert into buyer values (1), (4)
insert into sale values (1, 4), (4, 1), (3, 1)
delete from buyer
select buyer, count(*) from sale group by buyer
-- case: names that are words of DDL
alter vschema on device add vindex hash (`key`)
create table device (`key` int primary key, v int, key i (v))
insert into device values (1, 1), (4, 4)
alter table device add serial varchar(20)
alter table device add index (serial), add column (x int, `y` int)
alter table device modify `key` int after serial
alter table device drop key i
select * from device order by `key`
-- case: a unique key in the place of an index
create table mailed (id int primary key, mail int, key i (mail))
insert into mailed values (1, 7), (2, 7), (4, 8)
alter table mailed drop index i, add unique i (mail) -- fails
insert into mailed values (6, 8)
select id from mailed force index (i) where mail > 0 order by id
-- case: a first id that equals the last one
create table numbered_a (id int auto_increment primary key)
create table numbered_b (id int auto_increment primary key, v text)
insert into numbered_a values (null)
insert into numbered_b (v) with recursive n (i) as (select 1 union all select i + 1 from n where i < 600) select repeat('x', 1000) from n, numbered_a
select last_insert_id()
