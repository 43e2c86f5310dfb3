-- case: a moved row keeps every kind of value, and its update trigger fires once
create table m (id int primary key, f float, d decimal(8,3), b bit(5), e enum('x','y'), j json, p point, t timestamp(3) null, l varchar(5) charset latin1, h int invisible default 7, g int as (id * 2) stored, n int)
create trigger m_up before update on m for each row set new.n = old.n + 1, @fired = @fired + 1
set @fired = 0
insert into m (id, f, d, b, e, j, p, t, l, h, n) values (1, 0.1, 1.5, 9, 'y', '{"a": [1, 2.5]}', point(1, 2), '2020-01-02 03:04:05.678', 'é', 8, 0)
update m set id = 4 where id = 1
select *, h, @fired from m where id = 4
select count(*) from m
-- case: rows move in their order, and a failure moves none
create table m (id int primary key, v int check (v < 9))
insert into m values (1, 1), (2, 2), (3, 3), (4, 4), (6, 8)
update m set id = id + 1 order by id -- fails
update m set id = id + 1 order by id desc
update m set id = id + 20, v = v + 1 order by id -- fails
update ignore m set id = 2 where id > 3
update ignore m set id = id + 20, v = v + 1 order by id
select * from m order by id
-- case: a move is part of its transaction
create table m (id int auto_increment primary key, v int)
insert into m values (1, 1), (4, 4)
begin
update m set id = 6 where id = 1
savepoint s
update m set id = 0 where id = 4
select * from m order by id
rollback to s
commit
select *, last_insert_id() from m order by id
-- case: a moved parent takes the children that lie with it along
create table p (id int primary key)
create table c (p int, n int, at timestamp default '2020-01-01' on update current_timestamp, primary key (p, n), foreign key (p) references p (id) on update cascade)
create table d (id int primary key, foreign key (id) references p (id))
insert into p values (1), (2)
insert into c (p, n) values (1, 1), (1, 2), (2, 1)
insert into d values (2)
update p set id = 4 where id = 1
update p set id = 6 where id = 2 -- fails
select * from c where p = 4 order by n
update c set p = 11 where p = 4 -- fails
update c set p = 2, n = n + 5 where p = 4
select p, n from c order by p, n
-- case: a reference table cascades into a shard key
alter vschema add reference table color
create table color (name varchar(9) primary key)
create table paint (color varchar(9), n int, primary key (color, n), foreign key (color) references color (name) on update cascade on delete cascade)
insert into color values ('red'), ('tan')
insert into paint values ('red', 1), ('RED', 2), ('tan', 1)
update color set name = concat(name, 'ish')
update color set name = 'REDISH' where name = 'redish'
select * from paint where color = 'redish' order by n
delete from color where name = 'tanish'
select * from paint order by color, n
-- case: a tree that refers to itself
create table node (id int primary key, up int, foreign key (up) references node (id) on delete cascade on update cascade)
insert into node values (4, 1), (1, null) -- fails
insert into node values (1, null), (4, 1), (2, 4), (6, 2), (3, 3)
update node set id = 9 where id = 4 -- fails
update node set id = 9 where id = 6
delete from node where id = 4
delete from node where id = 3
select * from node order by id
-- case: a cascade has MySQL's depth
create table node (id int primary key, up int, foreign key (up) references node (id) on delete cascade)
insert into node with recursive n (i) as (select 1 union all select i + 1 from n where i < 17) select i, nullif(i - 1, 0) from n
delete from node where id = 1 -- fails
delete from node where id = 2 -- fails
delete from node where id = 3
select * from node order by id
-- case: a row that refers to itself cannot go
create table node (id int primary key, up int, foreign key (up) references node (id))
insert into node values (1, 1), (4, 1), (6, 4)
delete from node order by id -- fails
delete from node where id > 1 order by id desc
delete from node -- fails
-- case: a cascade takes more children than one batch
create table p (id int primary key, code varchar(5) unique)
create table c (id int primary key, code varchar(5), foreign key (code) references p (code) on update cascade on delete cascade)
insert into p values (1, 'a'), (4, 'b')
set cte_max_recursion_depth = 3000
insert into c with recursive n (i) as (select 1 union all select i + 1 from n where i < 2500) select i, if(i % 9, 'a', 'b') from n
update p set code = 'A' where id = 1
select cast(code as binary) b, count(*) from c group by b
delete from p where id = 1
select count(*) from c
-- case: foreign_key_checks turns the gate's checks off too
create table p (id int primary key)
create table c (id int primary key, p int, foreign key (p) references p (id) on delete cascade)
insert into p values (1), (4)
insert into c values (1, 4), (4, 1)
set foreign_key_checks = 0
insert into c values (2, 9)
delete from p where id = 4
insert /*+ set_var(foreign_key_checks = on) */ into c values (3, 9) -- fails
delete /*+ set_var(foreign_key_checks = on) */ from p where id = 1
set foreign_key_checks = 1
insert /*+ set_var(foreign_key_checks = off) */ into c values (6, 9)
select * from c order by id
-- case: a key's values may be defaults, expressions, generated or set by a trigger
create table p (id int primary key)
create table c (id int primary key, a int default 4, b int, g int as (b + 3) stored, t int, foreign key (a) references p (id), foreign key (g) references p (id), foreign key (t) references p (id))
create trigger c_in before insert on c for each row set new.t = new.t * 2
insert into p values (4), (6)
insert into c (id) values (1)
insert into c (id, a) values (2, 2 + 4), (3, '4.0')
insert into c (id, a) values (5, 2 + 3) -- fails
insert into c (id, b) values (5, 1)
insert into c (id, b) values (7, 4) -- fails
insert into c (id, t) values (7, 3)
insert into c (id, t) values (8, 4) -- fails
update c set b = 2 where id = 5 -- fails
delete from p where id = 4 -- fails
select * from c order by id
-- case: an update of another column in the key's index
create table p (id int primary key)
create table c (id int primary key, p int, state int, key (p, state), foreign key (p) references p (id))
insert into p values (4)
insert into c values (1, 4, 0), (6, 4, 0)
update c set state = 1 where id = 1
insert into c values (1, 4, 0) on duplicate key update state = 2
select * from c order by id
-- case: whole tables and sharded ones refer to each other
alter vschema add whole table w
create table p (id int primary key)
create table w (id int auto_increment primary key, p int, foreign key (p) references p (id) on delete cascade)
create table c (id int primary key, w int, foreign key (w) references w (id) on delete set null)
create table log (p int, foreign key (p) references p (id) on delete cascade)
insert into p values (1), (4)
insert into w (p) values (4), (1)
select last_insert_id()
insert into c values (4, 1), (6, 2)
insert into log values (4), (4), (1)
insert into log values (9) -- fails
delete from p where id = 4 -- warns
select * from c order by id
select * from log
-- case: a reference table refers to a sharded one
alter vschema add reference table r
create table p (id int primary key)
create table r (id int primary key, p int, foreign key (p) references p (id) on delete cascade)
insert into p values (1), (4)
insert into r values (1, 1), (2, 4)
insert ignore into r values (3, 9), (4, 4)
update r set p = 9 -- fails
delete from p where id = 4
select p.id, r.id from p join r
-- case: a foreign key is added over rows that exist
create table p (id int primary key)
create table c (id int primary key, p int)
insert into p values (1), (4)
insert into c values (1, 4), (4, 1), (6, 9)
alter table c add foreign key (p) references p (id) -- fails
show create table c
delete from c where id = 6
alter table c add constraint k foreign key (p) references p (id)
alter table c add column q int, add constraint l foreign key (q) references p (id) on delete set null
alter table c add column v int default 1, algorithm = copy
create index i on c (v) algorithm = copy
delete from p where id = 4 -- fails
update c set q = 9 -- fails
alter table c drop foreign key k
delete from p where id = 4
select * from c order by id
-- case: keys follow a renamed table
create table p (id int primary key, u int unique)
create table c (id int primary key, p int, foreign key (p) references p (id))
rename table p to q, c to d
alter table d rename to c
insert into q values (4, 1)
insert into q values (1, 1) -- fails
insert into c values (1, 4)
delete from q -- fails
-- case: a child is made before its parent, as a dump has it
set foreign_key_checks = 0
create table c (id int primary key, p int, foreign key (p) references p (id))
create table p (id int primary key)
set foreign_key_checks = 1
insert into p values (4)
insert into c values (1, 4)
delete from p -- fails
-- case: a unique key has its collation, and NULLs never clash
create table u (id int primary key, a varchar(9), b varchar(9) collate utf8mb4_bin, n int, unique (a), unique (b, n))
insert into u values (1, 'Ann', 'x', 1), (4, null, 'X', 1), (6, null, 'x', null), (2, null, 'x', null)
insert into u values (11, 'ánn', null, null) -- fails
insert into u values (11, null, 'x ', 1) -- fails
insert ignore into u values (11, 'Bo', null, 1), (3, 'BO', null, 1), (5, 'Cy', 'X', 1)
update u set a = 'ANN' where id = 4 -- fails
update u set a = 'ANN' where id = 1
update u set n = 1 where id = 6 -- fails
select * from u order by id
-- case: an upsert changes the row of the first key that clashes
create table u (id int primary key, z int, a int not null, m int, n int, unique (z), unique (m), unique (a))
insert into u values (1, 1, 1, 1, 0), (4, 4, 4, 4, 0), (6, 6, 6, 6, 0), (2, 2, 2, 2, 0)
insert into u values (3, 1, 4, 2, 0) on duplicate key update n = n + 1
insert into u values (3, 6, 9, 1, 0) on duplicate key update n = n + 10
insert into u values (2, 6, 4, 1, 0) on duplicate key update n = n + 100
insert into u values (11, 2, 9, 6, 0) on duplicate key update n = n + 1000
insert into u values (3, 4, 9, 9, 0) on duplicate key update m = 1 -- fails
insert into u values (3, 4, 9, 9, 0) on duplicate key update id = values(id), a = values(a)
select * from u where id = 3
replace into u values (11, 1, 2, 6, 0)
select * from u order by id
-- case: an upsert by a natural key gives the id of the row that is there
create table u (id int auto_increment primary key, name varchar(9) unique, n int)
insert into u values (1, 'a', 0), (4, 'b', 0)
insert into u (name, n) values ('a', 1) on duplicate key update id = last_insert_id(id), n = n + 1
insert into u (name, n) values ('b', 1) on duplicate key update id = last_insert_id(id), n = n + 1
select last_insert_id()
insert into u (name, n) values ('b', 1), ('a', 1) as new on duplicate key update n = u.n + new.n
insert into u (name, n) values ('a', 1) on duplicate key update n = n
select * from u order by id
-- case: a transaction may give a value to another row
create table u (id int primary key, name varchar(9) unique)
insert into u values (1, 'a'), (4, 'b')
begin
delete from u where id = 1
insert into u values (6, 'a')
update u set name = 'c' where id = 4
update u set name = 'b' where id = 6
insert into u values (2, 'c') -- fails
insert into u values (2, 'a')
commit
lock tables u write
insert into u values (3, 'b') -- fails
insert into u values (3, 'd'), (11, 'e') -- warns
unlock tables
select * from u order by id
-- case: a primary key that lacks the shard key
alter vschema on ticket add vindex hash (owner)
create table ticket (id int auto_increment primary key, owner int not null)
insert into ticket (owner) values (1), (4)
insert into ticket values (1, 4) -- fails
insert into ticket values (1, 4) on duplicate key update owner = values(owner)
select * from ticket where owner = 4 order by id
update ticket set owner = 1
replace into ticket values (2, 4)
select * from ticket order by id
-- case: unique keys on generated columns, dates and values that a trigger sets
create table u (id int primary key, mail varchar(20), low varchar(20) collate utf8mb4_bin as (lower(mail)) unique, day date unique, price decimal(5,2) unique, t int unique)
create trigger u_in before insert on u for each row set new.t = abs(new.t)
insert into u (id, mail, day, price, t) values (1, 'A@x', '2020-01-02', 1.5, 3)
insert into u (id, mail) values (4, 'a@X') -- fails
insert into u (id, day) values (4, 20200102) -- fails
insert into u (id, price) values (4, '1.499') -- fails
insert into u (id, t) values (4, -3) -- fails
insert into u (id, mail) values (4, 'b@x')
update u set mail = 'A@X' where id = 4 -- fails
replace into u (id, mail) values (6, 'a@x')
select * from u order by id
-- case: a unique key is added and dropped
create table u (id int primary key, a int, b int)
insert into u values (1, 1, 1), (2, 1, 2), (4, 3, 2)
create unique index i on u (a) -- fails
alter table u add c int, add constraint j unique (b) -- fails
show create table u
create unique index k on u (a, b)
insert into u values (6, 1, 1) -- fails
drop index k on u
insert into u values (6, 1, 1)
-- case: writes through a view keep the keys
create table p (id int primary key, u int unique)
create table c (id int primary key, p int, foreign key (p) references p (id) on delete cascade)
create view pv as select u as code, id as number from p
insert into pv values (1, 1), (4, 4)
insert into pv values (1, 6) -- fails
insert into c values (1, 4), (4, 1)
update pv set code = 4 where number = 1 -- fails
delete from pv where code = 4
delete p from p join c on c.p = p.id where c.id = 4
select * from c
-- case: a value that a transaction has taken to another shard stays taken
create table u (id int primary key, mail varchar(9) unique)
insert into u values (1, 'x')
begin
update u set id = 4 where id = 1
insert into u values (2, 'x') -- fails
commit
replace into u values (1, 'x'), (4, 'x')
replace into u values (1, 'x'), (6, 'x'), (2, 'x')
select * from u
-- case: an upsert that respells a key moves its row
alter vschema on u add vindex xxhash (k)
create table u (k varchar(9) primary key, mail varchar(9) unique) -- warns
insert into u values ('a', '1'), ('b', '2'), ('c', '3'), ('d', '4')
insert into u values ('A', '1'), ('B', '2'), ('C', '3'), ('D', '4') on duplicate key update k = values(k)
replace into u values ('A', '5'), ('B', '6'), ('C', '7'), ('D', '8')
select * from u order by k
-- case: an ALTER cannot take a key's values away
create table p (id int primary key, code varchar(9) not null unique)
create table c (id int primary key, code varchar(9), foreign key (code) references p (code))
insert into p values (1, 'long')
insert into c values (4, 'long')
set sql_mode = ''
alter table c modify code varchar(2) -- fails
set sql_mode = default
alter table c modify code varchar(9) not null
alter table c modify code varchar(12) not null
select * from c
-- case: a cascade sets only the columns that have changed
create table p (id int primary key, a varchar(9), b int, unique (a, b))
create table c (id int primary key, a varchar(9), b int, foreign key (a, b) references p (a, b) on update cascade)
insert into p values (1, 'A', 1)
insert into c values (1, 'a', 1), (4, 'a', 1)
update p set b = 2
select * from c order by id
update p set a = 'Á'
select * from c order by id
