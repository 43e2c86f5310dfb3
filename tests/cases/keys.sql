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
-- case: unique keys on prefixes
create table pre (id int primary key, s varchar(20), unique (s(3)))
insert into pre values (1, 'abcd'), (4, 'ab'), (6, null), (2, null), (3, 'a%_x'), (11, 'ßss')
insert into pre values (14, 'ABCx') -- fails
insert into pre values (7, 'ábc') -- fails
insert into pre values (5, 'AB') -- fails
insert into pre values (5, 'ab '), (8, 'axyz'), (9, 'a!'), (10, 'a\\b')
insert into pre values (12, 'a%_') -- fails
insert into pre values (15, 'ssßy') -- fails
insert into pre values (16, 'ssß') -- fails
insert ignore into pre values (17, 'abc1'), (18, 'xyz1'), (19, 'xyz2'), (20, 'xyz3')
update pre set s = 'abcz' where id = 4 -- fails
update pre set s = 'abcz' where id = 1
insert into pre values (21, 'abc2') on duplicate key update s = concat(s, '!')
insert into pre values (22, 'abc2') on duplicate key update s = 'xyz' -- fails
replace into pre values (23, 'xyz9'), (4, 'abc')
select * from pre order by id
create table padded (id int primary key, s text collate utf8mb4_general_ci, b blob, n int, unique (s(4), n), unique (b(2)))
insert into padded values (1, 'ab', 0x000102, 1), (4, 'ab', 0x00, 2), (2, 'abcd\te', null, 1)
insert into padded values (6, 'ab  z', null, 1) -- fails
insert into padded values (7, 'ABCD', null, 1) -- fails
insert into padded values (8, 'abcd', 0x0001ff, 2) -- fails
insert into padded values (3, 'abcd', 0x00, 2) -- fails
insert into padded values (3, 'abcd', 0x0000, 2)
select id from padded order by id
-- case: a prefix of the shard key, and one that is added later
create table named (name varchar(20) primary key, city varchar(20) charset latin1, unique (name(2)))
insert into named values ('anna', 'Århus'), ('bo', 'Århult'), ('cy', 'Oslo'), ('di', 'Bern'), ('ed', 'århem')
insert into named values ('anders', '') -- fails
insert into named values ('anton', '') -- fails
insert into named values ('andy', '') -- fails
alter table named add unique (city(3)) -- fails
alter table named add unique (city(5))
insert into named values ('fay', 'ÅRHUSET') -- fails
insert into named values ('gil', 'ÅRHUSET') -- fails
show create table named
-- case: unique keys on expressions
create table fun (id int primary key, mail varchar(20) collate utf8mb4_bin, state enum('on', 'off'), n int, unique ((lower(mail))), unique one_on ((if(state = 'on', ifnull(n, 0), null))))
insert into fun values (1, 'Ann', 'on', 1), (4, 'Bo', 'off', 1), (6, null, 'on', null), (2, null, 'off', null)
insert into fun values (7, 'ANN', 'off', 0) -- fails
insert into fun values (3, 'bO', 'off', 0) -- fails
insert into fun values (5, 'cy', 'on', 0) -- fails
update fun set state = 'on' where id = 4 -- fails
update fun set state = 1, n = 2 where id = 4
insert ignore into fun values (8, 'di', 'on', 3), (9, 'DI', 'on', 4), (10, 'ed', 'on', 3), (11, 'ed', 'on', 4)
insert into fun values (12, 'aNN', 'off', 9) on duplicate key update n = 7
replace into fun values (13, 'ED', 'on', 2)
select * from fun order by id
alter table fun add unique ((id % 3)) -- fails
alter table fun add unique ((concat(mail, 'é''\\')))
create table doc (id int primary key, j json, unique ((cast(j->>'$.n' as char(9)))), unique ((cast(j->'$.z' as unsigned array))), unique ((id % 50)))
insert into doc values (1, '{"n": "a", "z": [1, 2]}'), (2, '{"z": []}'), (3, '{}'), (4, null), (5, '{"n": "b", "z": [3]}')
insert into doc values (6, '{"n": "A"}') -- fails
insert into doc values (7, '{"z": [9, 2]}') -- fails
insert into doc values (8, '{"z": [3, 8]}') -- fails
insert into doc values (51, null) -- fails
insert into doc values (54, null) -- fails
update doc set j = json_set(j, '$.n', 'b') where id = 1 -- fails
select * from doc order by id
-- case: a key whose vindex tells equal texts apart
alter vschema on spelled add vindex xxhash (name)
create table spelled (name varchar(9) primary key) -- warns
insert into spelled values ('ann'), ('bo')
insert ignore into spelled values ('Ann'), ('ANN'), ('aNN'), ('BO'), ('Bo'), ('cy')
select * from spelled order by name
-- case: reads and writes by a unique key
create table who (id int primary key, mail varchar(20) unique, a int, b binary(2), v int, unique (a, b))
insert into who values (1, 'ann', 1, 'xx', 0), (4, 'bö', 1, 'yy', 0), (6, 'cy', 2, 'xx', 1), (2, null, null, 'xx', 1)
select * from who where mail = 'ANN'
select * from who where mail = 'bo' order by v limit 1
select * from who where mail = 'ann' and v = 1
select * from who where mail = 'nobody'
select * from who where mail = null
select * from who where mail = 'ann' limit 1, 1
select found_rows()
select count(*), max(id) from who where mail = 'cy'
select count(*) from who where mail = 'nobody'
select exists (select 1 from who where mail = 'bo')
select id from who where mail in ('ann', 'Ann', 'cy', null) order by id
select id from who where mail in ('ann', 'bo', 'nobody') order by id desc
select id from who where mail = 0 order by id -- warns
select id from who where a = '1' and b = 'yy'
select id from who where (a, b) in ((1, 'xx'), (2, 'xx')) order by id
select x.id, y.id from who x join who y on y.a = x.a where x.mail = 'bo' order by y.id
update who set v = v + 1 where mail = 'bo'
update who set v = v where mail = 'bo'
update who set v = 7 where mail in ('ann', 'cy')
update who set v = 7 where mail = 'nobody'
begin
update who set id = 14 where mail = 'ann'
select id from who where mail = 'ann' for update
delete from who where mail = 'cy'
insert into who values (3, 'cy', 3, 'zz', 0)
select id from who where mail in ('ann', 'cy') order by id for share
rollback
select id from who where mail = 'ann'
select count(*), sum(id) from who where mail in ('ann', 'cy')
delete from who where mail = 'cy'
delete from who where mail = 'cy'
select * from who order by id
-- case: a lookup on a column that is not unique
alter vschema on trade add vindex hash (id)
alter vschema on trade add vindex lookup (city)
alter vschema on trade add vindex by_day (day) using consistent_lookup with owner = trade, table = sale_by_day, from = day, to = keyspace_id
create table trade (id int auto_increment primary key, city varchar(20) default 'Oslo', day date, v int)
insert into trade (city, day, v) values ('Bern', '2020-01-01', 1), ('BERN', '2020-01-02', 2), (null, null, 3), ('Åre', 20200101, 4)
insert into trade (v) values (5), (6)
insert into trade select id + 10, concat(city, ''), day + interval 1 day, v from trade where id < 5
select id from trade where city = 'bern' order by id
select id from trade where city in ('are', 'oslo', null) order by id
select count(*) from trade where city = 'nowhere'
select id from trade where day = '2020-01-02' order by id
update trade set city = 'Rome' where id = 3
update trade set city = concat(city, 'x') where city = 'bern' and v = 1
insert into trade (id, city) values (4, 'Pisa'), (20, 'Pisa') on duplicate key update city = 'Bari'
replace into trade (id, city) values (5, 'Riga')
update trade set id = 21 where id = 2
begin
insert into trade (id, city) values (22, 'Kiel'), (23, 'Kiel')
select id from trade where city = 'kiel' order by id
rollback
lock tables trade write
insert into trade (id, city) values (24, 'Graz')
select id from trade where city = 'graz'
unlock tables
select id, city from trade where city in ('rome', 'bernx', 'bern', 'pisa', 'bari', 'riga', 'kiel', 'graz') order by id
set transaction_isolation = 'READ-COMMITTED'
delete from trade where city = 'bernx'
alter table trade modify city varchar(20) collate utf8mb4_bin
select id from trade where city = 'BERN' order by id
select * from trade order by id
-- case: a lookup on a column whose values an ALTER replaces
alter vschema on redone add vindex hash (id)
alter vschema on redone add vindex lookup (u)
create table redone (id int primary key, a int, u int)
insert into redone values (1, 1, 1), (4, 4, 4), (6, 6, 6)
select id from redone where u = 4
alter table redone modify u int as (a + 100) stored
select id from redone where u in (104, 101) order by id
alter table redone drop column u, add column u int default 5
select id from redone where u = 5 order by id
-- case: keys on expressions that are rounded, or on wide characters
create table third (id int primary key, u int, s varchar(9) collate utf16_bin, t varchar(9) collate utf32_bin, unique k ((u / 3)), unique s ((lower(s))), unique t ((left(t, 2))))
insert into third values (1, 1, 'Äb', 'xyz')
insert into third values (4, 1, null, null) -- fails
insert into third values (4, 2, 'äB', null) -- fails
insert into third values (4, 2, null, 'xya') -- fails
insert ignore into third values (4, 2, 'c', 'c'), (2, 2, 'd', 'd'), (6, 4, 'C', 'e')
update third set u = 2 where id = 1 -- fails
select * from third order by id
-- case: shard keys of several columns
alter vschema on m_user add vindex by_tenant (tenant, id) using multicol with column_count = 2, column_bytes = '1', column_vindex = 'collation_xxhash,hash'
alter vschema on m_post add vindex by_tenant (tenant, author)
alter vschema on m_cell add vindex multicol (x, y, z)
create table m_user (tenant varchar(9) not null default 'a', id int auto_increment, mail varchar(9), primary key (id, tenant), unique (mail))
create table m_post (id int primary key, tenant varchar(9), author int, foreign key (author, tenant) references m_user (id, tenant) on delete cascade on update cascade)
create table m_cell (x int, y int default 4, z int, v int, primary key (x, y, z))
insert into m_user (tenant, mail) values ('a', 'a1'), ('b', 'b1'), ('É', 'e1'), (lower('C'), 'c1'), (default, 'a2')
insert into m_user (mail) values ('a3')
insert into m_user values ('d', 9, 'A1') -- fails
insert into m_post select id + 100, upper(tenant), id from m_user
insert into m_post values (1, 'b', 1) -- fails
select * from m_user where tenant = 'e' and id = 3
select * from m_user where tenant = 'A' order by id
select * from m_user where id = 2
select id from m_user where (tenant, id) in (('a', 1), ('c', 4)) order by id
select u.mail, p.id from m_user u join m_post p on p.tenant = u.tenant and p.author = u.id order by p.id
select u.mail, p.id from m_user u join m_post p on p.tenant = u.tenant order by p.id, u.id
select u.id, p.id from m_user u left join m_post p on p.author = u.id order by u.id
select tenant, count(*) from m_user group by tenant order by tenant
update m_user set tenant = 'b' where tenant = 'a' and id = 1
update m_user set tenant = 'd' where id = 5
update m_user set id = id + 20 where tenant = 'c'
delete from m_user where tenant = 'e'
select * from m_post order by id
insert into m_cell (z, x) values (1, 1), (2, 4), (1 + 2, '6')
insert into m_cell values (4, 4, 2, 0) on duplicate key update v = 1
update m_cell set y = 1 where x = 4 and y = 4 and z = 2
update m_cell set x = z, z = 1
select * from m_cell where x in (1, 2, 3) and y in (1, 4) order by x
rename table m_cell to m_grid
alter table m_grid rename column y to w
select * from m_grid where x = 2 and w = 1 and z = 1
drop table m_grid
alter vschema drop table m_grid
-- case: triggers that are tied by the shard key
alter vschema on t_sale add vindex hash (buyer)
create table t_buyer (id int primary key, total int not null default 0, cap int)
create table t_sale (buyer int, n int, amount int, primary key (buyer, n))
create table t_log (buyer bigint, seq int, line varchar(40), primary key (buyer, seq))
create trigger t_cap before insert on t_sale for each row begin declare room int; select cap - total into room from t_buyer where id = new.buyer; if new.amount > room then signal sqlstate '45000' set message_text = 'can''t'; end if; end
create trigger t_add after insert on t_sale for each row begin update t_buyer set total = total + new.amount where id = new.buyer; insert into t_log select new.buyer, count(*), 'it''s sold' from t_log where buyer = new.buyer; end
create trigger t_mend after update on t_sale for each row update t_buyer b set total = total + new.amount - old.amount where b.id = old.buyer
create trigger t_take after delete on t_sale for each row update t_buyer set total = total - old.amount where id = old.buyer
insert into t_buyer values (1, 0, 10), (4, 0, 20), (6, 0, 5)
insert into t_sale values (1, 1, 3), (4, 1, 4), (1, 2, 5)
insert into t_sale values (4, 2, 1), (6, 1, 6) -- fails
insert into t_sale select id, 9, 1 from t_buyer -- fails
insert into t_sale select buyer + 3, n + 5, 1 from t_sale where buyer = 1
update t_sale set amount = amount + 1
delete from t_sale order by amount desc limit 1
replace into t_sale values (4, 1, 2)
select * from t_buyer order by id
select * from t_log order by buyer, seq
-- case: routines that are tied by the shard key
create table r_buyer (id int primary key, total int)
create table r_sale (buyer int, n int, amount int, primary key (buyer, n), foreign key (buyer) references r_buyer (id))
create table r_old (buyer int, n int, amount int, primary key (buyer, n))
drop function if exists r_spent
drop procedure if exists r_buy
drop procedure if exists r_archive
create function r_spent(who int) returns int reads sql data return (select ifnull(sum(amount), 0) from r_sale where buyer = who)
create procedure r_buy(amount int, who int, out spent int) begin declare n int; select count(*) + 1 into n from r_sale s where s.buyer = who for update; insert into r_sale (buyer, n, amount) values (who, n, amount); set spent = r_spent(who); update r_buyer set total = spent where id = who; end
create procedure r_archive(who int) begin call r_buy(0, who, @unused); insert into r_old select buyer, n, amount from r_sale where buyer = who; delete from r_sale where buyer = who; select o.n, b.total from r_old o join r_buyer b on b.id = o.buyer where o.buyer = who order by o.n; end
insert into r_buyer values (1, 0), (4, 0), (6, 0)
call r_buy(5, 1, @spent)
set @who = 4
begin
call r_buy(7, @who, @spent)
call r_buy(2, '4', @spent)
call r_buy(1, 1, @other)
commit
call r_buy(1, 2, @spent) -- fails
select @spent, @other, r_spent(4)
select id, r_spent(id) from r_buyer order by 2 desc
select total, r_spent(1) from r_buyer where id = 1
set @all = r_spent(1)
call r_archive(4)
select @all, r_spent(4)
select * from r_old order by buyer, n
drop function r_spent
drop procedure r_buy
drop procedure r_archive
-- case: an upsert looks for a parent when it comes to its index
alter vschema add reference table o_kind
alter vschema on o_item add vindex hash (slot)
create table o_kind (id int primary key)
create table o_owner (id int primary key)
create table o_item (owner int, n int, slot int not null, kind int, v int, primary key (owner, n), unique (slot), foreign key (owner) references o_owner (id), foreign key (kind) references o_kind (id))
insert into o_kind values (1), (2)
insert into o_owner values (1), (4)
insert into o_item values (1, 1, 1, 1, 0)
insert into o_item values (1, 1, 4, 9, 0) on duplicate key update v = v + 1
insert into o_item values (9, 1, 1, 1, 0) on duplicate key update v = v + 1 -- fails
insert into o_item values (4, 1, 4, 9, 0) on duplicate key update v = v + 1 -- fails
select * from o_item
-- case: a row that UPDATE IGNORE skips leaves its new key to the next
create table i_parent (id int primary key)
create table i_child (id int primary key, parent int, foreign key (parent) references i_parent (id))
insert into i_parent values (1), (2), (4), (6)
insert into i_child values (4, 1), (6, 2)
update ignore i_parent set id = 9
select * from i_parent order by id
-- case: a row that UPDATE IGNORE skips has run its cascades first
create table j_parent (id int primary key)
create table j_child (id int primary key, parent int unique, foreign key (parent) references j_parent (id) on update cascade)
insert into j_parent values (1), (2), (4)
insert into j_child values (4, 1), (1, 4)
update ignore j_parent set id = 2 where id = 1
update ignore j_parent set id = 4 where id = 1 -- fails
select * from j_child order by id
-- case: each row that UPDATE IGNORE skips has its warning
alter vschema on j_pair add vindex hash (b)
create table j_pair (a int, b int, u int unique, primary key (a, b))
insert into j_pair (a, b) values (2, 2), (2, 4), (3, 2), (4, 2), (4, 3)
update ignore j_pair set a = 11, b = 2 where coalesce(b) > 1
select * from j_pair order by a, b
-- case: a row that refers to itself in another spelling
create table s_self (id varchar(4) primary key, up varchar(4), foreign key (up) references s_self (id))
insert into s_self values ('a', 'A'), ('B', null)
delete from s_self where id = 'a' -- fails
update s_self set id = 'b', up = 'b' where id = 'b'
select * from s_self order by id
-- case: an upsert takes the row of its first key, though that of a later one could not be updated
create table f_first (id int primary key, a int unique, b int unique, c int unique)
insert into f_first values (4, 1, 1, 1), (1, 2, 2, 2), (2, 3, 3, 3)
insert into f_first values (3, 1, 2, 9) on duplicate key update c = c + 1 + (id = 4) * 10
insert into f_first values (3, 8, 2, 9) on duplicate key update c = 3 -- fails
select * from f_first order by id
