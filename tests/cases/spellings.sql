-- case: odd dates as join keys, shard keys and written values
create table born (id int primary key, day date, at datetime(2), ts timestamp null)
create table dated (day date primary key, n int, at datetime)
set sql_mode = 'ALLOW_INVALID_DATES'
insert into born values (1, '1961-05-00', '2020-00-00 10:00:00.00', 0), (4, '2023-02-31', 0, '2020-01-01'), (6, 0, '2020-01-01 00:00:00.50', null), (2, '2020-01-01', null, 0)
insert into dated values ('1961-05-00', 1, 0), ('2023-02-31', 2, '2020-00-00 10:00:00'), (0, 3, null), ('2020-01-01', 4, '2020-01-01')
set sql_mode = default
select b.id, d.n from born b join dated d on d.day = b.day
select b.id, d.n from born b join dated d on d.at = b.at
select id from born where day in (select day from dated where n < 4)
select b.id, d.n from born b left join dated d using (day) where b.id = 4
create table twin like born
insert into twin select * from born -- fails
set sql_mode = 'ALLOW_INVALID_DATES'
insert into twin select * from born
update twin t join born b on b.id = t.id + 3 set t.day = b.day, t.at = b.at, t.ts = b.ts
select * from twin
set sql_mode = default
update dated set n = n + 10 order by n limit 3
delete from dated order by n desc limit 2
select * from dated
-- case: blank and empty labels stay apart
create table state (id int primary key, e enum('', 'a', '2') not null, s set('x', 'y'), n tinyint)
insert ignore into state values (1, 'wrong', '', 1), (4, '', 'x,y', 2), (2, '2', 'y', 3), (6, 'a', null, 127)
create table again like state
insert into again select * from state
select id, e + 0, s + 0 from again
update again a join state b on b.id = a.id - 3 set a.e = b.e
select id, e + 0 from again
select a.id, b.id from state a join state b on a.e + 0 = b.id - 1
create table doubled (id int primary key, e enum('', 'a', '2') not null, n tinyint, twice tinyint as (n * 200) stored)
insert into doubled (id, e, n) select id, e, n from state where id = 1 -- fails
select count(*) from doubled
-- case: labels beyond the first plane
create table mood (id int primary key, face enum('😀', '😢', 'why?'), tags set('🍎', '🍐', 'x'), wide enum('𝄞', 'b') charset utf16)
insert into mood values (1, '😀', '🍎,x', '𝄞'), (4, '😢', '🍐', 'b'), (6, 'why?', '', null)
select a.face, b.tags, b.wide from mood a join mood b on b.id = a.id + 3
update mood set face = '😢', tags = '🍐,🍎' order by id limit 1
insert into mood select id + 10, face, tags, wide from mood
select * from mood order by face, id
-- case: every family of character sets crosses
create table word (k varchar(9) charset utf8mb3 primary key, a varchar(9) charset ucs2, b text charset utf8mb3, c char(3) charset macroman, d varchar(9) charset gbk, e enum('é', 'x') charset utf8mb3, n int)
insert into word values ('é', 'ü', 'ß', 'å', '中', 'é', 1), ('b', 'É', 'B', 'b', 'b', 'x', 2), ('中', 'B', 'É', 'c', 'é', null, 3), ('z', null, '', '', '', 'x', 4)
select x.k, y.* from word x join word y on y.k = x.b
select x.n, y.n from word x join word y on y.a = x.a
update word set a = concat(a, 'é'), b = concat(k, b), c = 'é' order by n limit 3
insert into word select concat(k, 'ñ'), a, b, c, d, e, n + 10 from word
insert into word (k, n) values (concat('ç', 'x'), 50)
delete from word order by n desc limit 2
select * from word
-- case: SET_VAR holds for every step
create table shot (id int auto_increment primary key, at timestamp null, n int not null, s varchar(3))
set time_zone = '+00:00'
insert into shot values (1, '2023-09-01 20:00:00', 1, 'a'), (4, '2023-09-01 21:00:00', 2, 'b'), (6, '2023-09-01 10:00:00', 3, 'c')
select /*+ SET_VAR(sql_select_limit = 2) */ 1 from shot
select /*+ set_var(sql_select_limit = 1) set_var(sql_select_limit = 2) */ a.id from shot a join shot b on b.n = a.id or b.id = 6 order by 1
select count(*) from shot a where a.id in (select /*+ set_var(time_zone = '+09:00') */ n + 3 from shot where hour(at) = 5)
select /*+ set_var(time_zone = '-02:00') */ @@time_zone, count(distinct hour(at)), max(at) from shot
update /*+ set_var(time_zone = '+09:00') */ shot set at = '2024-01-01 09:00:00' order by id limit 1
update /*+ set_var(sql_mode = 'ANSI_QUOTES') */ shot set s = 'too long', n = null order by id desc limit 1
insert /*+ set_var(sql_mode = 'NO_AUTO_VALUE_ON_ZERO') */ into shot (id, n) values (0, 9), (40, 9)
insert /*+ set_var(timestamp = 1000000000) */ into shot (id, at, n) select id + 50, now(), n from shot where id < 5
select * from shot
select @@time_zone, @@sql_select_limit
-- case: what is evaluated once is evaluated once
create table lot (id int primary key, tag varchar(40), x double)
insert into lot (id) values (1), (2), (3), (4), (5), (6)
with t as (select uuid() u) update lot, t set tag = t.u
select count(distinct tag) from lot
create view luck as select rand() r
update lot, luck set x = r
select count(distinct x) from lot
select id, rand(3) from lot order by id
select id, rand(id) from lot
set @seed = 5
update lot set x = rand(@seed)
select id, x from lot
insert into lot (id, x) values (11, rand(7)), (14, rand(7)), (16, rand(7))
select id, x from lot where id > 10
update lot set tag = concat(@@server_id, @@port, @@server_uuid = '', version() = '')
select count(distinct tag) from lot
insert into lot (id, tag) values (21, @@server_uuid), (24, @@server_uuid), (26, @@global.server_uuid), (27, @@server_uuid)
select count(distinct tag) from lot where id > 20
update lot set tag = uuid_short()
select count(distinct tag) from lot
select @@autocommit, @@sql_mode, @@max_sort_length, @@long_query_time, @@ft_stopword_file, version(), id from lot order by id limit 2
select no_such_function(id) from lot -- fails
-- case: one clock for a statement
create table stamp (id int primary key, n int, made datetime(6) default (now(6) + interval 1 day), changed timestamp(6) null on update current_timestamp(6))
insert into stamp (id, n) values (1, 1), (4, 2), (6, 3)
update stamp set n = n + 1
select count(distinct made), count(distinct changed) from stamp
update stamp set n = id * 9 order by id limit 9
insert into stamp (id) select id + 10 from stamp
select count(distinct made), count(distinct changed) from stamp
create table beat (at datetime(6) default current_timestamp(6) primary key, also datetime(6) default current_timestamp(6))
insert into beat () values ()
select at = also from beat
-- case: a strict write fails on a row that its condition rejects
create table raw (id int primary key, code varchar(8), n int)
create table cooked (id int primary key)
insert into raw values (1, 'x', 0), (4, '25', 5)
update raw set n = 1 where code + 0 = 25 order by id limit 5 -- fails
insert into cooked select id from raw where code = 25 -- fails
delete raw from raw join raw other on other.id = raw.id - 3 where 10 / other.n > 1 -- fails
select * from raw
set sql_mode = ''
update raw set n = 2 where id > 0 and n > 1 order by id limit 5
select * from raw
-- case: rows see the columns before them
create table cell (id int auto_increment primary key, a int default 7, b int, c varchar(5) default 'x')
insert into cell (id, b) values (null, id + 5), (null, cell.id), (null, a)
insert into cell set b = 3, id = b * 100, a = id + 1
insert into cell (b, id, c) values (1, a + 400 + b, default), (2, b + 500, 'y')
insert into cell (_rowid, b) values (700, 1), (704, 2)
select * from cell where id = 704
update cell set a = default, c = default(c), b = default order by id desc limit 4
select * from cell
-- case: rows of a split insert run in their order
create table turn (id int primary key, n int)
set @n = 0
insert into turn values (4, @n), (1, @n), (6, @n := @n + 1), (2, @n)
insert into turn values (14, last_insert_id(5)), (11, last_insert_id(last_insert_id() + 1)), (16, last_insert_id(9))
select *, @n, last_insert_id() from turn
-- case: a lone row of a split insert is one of several
create table must (id int primary key, name varchar(9) not null, n int not null default 3)
set sql_mode = ''
insert into must values (1, null, default), (4, 'kim', null)
insert into must (id, name) values (1, null), (6, null) as new on duplicate key update n = length(new.name) + 20
replace into must values (4, null, 1), (2, 'x', 2)
insert into must values (9, null, 1) -- fails
select * from must
-- case: aliases in every spelling
create table term (id int primary key, day date, n int, end int)
insert into term values (1, '2023-03-01', 30, 2), (4, '2023-03-02', 1, 1), (6, '2023-03-03', 9, 3)
select case when n > 5 then 0 else end end end from term order by end, id limit 1
select n 'day' from term order by day limit 1
select interval n day + day day from term order by day limit 1
select interval(n, 2, 10) day, id from term order by day desc limit 1
select -n "n" from term order by n limit 1
select {d '2023-01-01'} + interval n day day from term order by day limit 1
-- case: found rows of every window
create table page (id int primary key)
insert into page values (1), (2), (3), (4), (6)
select 'x' from page limit 2, 2
select found_rows()
select 'x' from page limit 9, 2
select found_rows()
select 'x' from page limit 0
select found_rows()
select id from page order by id limit 3 offset 4
select found_rows()
-- case: a view does not see temporary tables
create table shelf (id int primary key, n int)
insert into shelf values (1, 1), (4, 2), (6, 3)
create view plain_shelf as select id, n from shelf where n > 1
create view summed as select sum(n) total from shelf
create view over_summed as select total + 1 more from summed
create temporary table shelf (id int, other int)
insert into shelf values (4, 40)
select * from summed
select * from over_summed
select * from plain_shelf join shelf using (id)
begin
update plain_shelf set n = n + 1
select * from plain_shelf
commit
-- case: order matters to foreign keys
create table node (tree int, id int, up int, primary key (tree, id), foreign key (tree, up) references node (tree, id) on delete cascade)
insert into node values (1, 1, null), (1, 2, 1), (1, 3, 2), (4, 1, null), (4, 2, 1)
delete from node order by id desc, tree limit 3
select * from node
insert into node values (1, 2, 1), (4, 2, 1)
delete from node order by id, tree limit 9
select * from node
-- case: safe updates judge the tables
create table task (id int primary key, team int, prio int, done int, key (prio))
create table crew (id int primary key, size int)
insert into task values (1, 4, 1, 0), (4, 1, 2, 0), (3, 9, 3, 0), (6, 6, 4, 0)
insert into crew values (1, 1), (4, 2)
set sql_safe_updates = 1
update task set done = 2 where prio = 2 order by id
delete from task where done = 9 limit 1
update task set done = 3 where done = 0 order by id -- fails
delete from task order by id -- fails
select * from task
-- case: joins in every grammar
create table j (id int primary key, n int)
insert into j values (1, 4), (4, 6), (6, 9)
select a.id, b.id, c.id from j a left join j b join j c on c.id = b.n on b.id = a.n
select a.id, b.id, c.id from j a right join j b left join j c on c.id = b.n on b.id = a.n and c.id is null
select a.id, c.id from j a join j b natural join j c on b.id = a.n
select a.id, d.id from j a left join j b join j c left join j d on d.id = c.n on c.id = b.id on b.id = a.n where a.id < 6
select a.id, b.id from { oj j a left outer join j b on b.id = a.n } where a.id in (1, 6)
select a.id, c.id from { oj { oj j a left join j b on b.id = a.n } left join j c on c.id = b.n }, j z where z.id = 1
update { oj j a left outer join j b on b.id = a.n } set a.n = 0 where b.id is null
select * from j
-- case: what depends on a group
create table net (id int primary key, a int, b int, c int as (a + b), u int, big varchar(300))
insert into net (id, a, b, u) values (1, 1, 2, 1), (4, 1, 2, 2), (6, 2, 2, 3)
select c, count(distinct u) from net group by a, b
select c, count(distinct u) from net group by a -- fails
select b, sum(u) / count(*) from net where b = 2 group by a
-- case: the widest rows
create table wide (id int primary key, body varbinary(65528) not null)
create table wider (id int primary key, a varchar(30000) charset latin1, b varchar(35520) charset latin1)
insert into wide values (1, 'a'), (4, 'b')
insert into wider values (1, 'a', 'b'), (4, 'c', 'd')
update wide set body = concat(body, 'x') order by id desc limit 1
update wide set body = repeat('x', 65529) order by id limit 1 -- fails
insert into wide select id + 10, body from wide
update wider set a = b, b = 'e' order by id limit 1
delete from wide where body <> 'z' order by id limit 1
select a.*, b.* from wide a join wider b on b.id = a.id - 10
-- case: writes through a view of one table
create table pet (id int auto_increment primary key, kind varchar(8) default 'cat', age int, name varchar(9))
create view cat (years, number, called) as select age, id, name from pet where kind = 'cat'
create view kitten as select * from cat where years < 2 with check option
create view nameless as select name, age from pet
create view described as select id, age, age * 12 as months from pet
insert into cat values (1, 4, 'a'), (5, 1, 'b')
insert into cat (called) values ('c'), ('d')
insert into nameless values ('e', 3), ('f', 0)
insert into kitten set years = 0, number = 20
insert into kitten values (9, 21, 'old') -- fails
insert into cat select years + 1, number + 30, called from cat
insert into cat values (7, 4, 'x') on duplicate key update years = years + 10
replace into cat values (2, 1, 'new')
update cat set called = upper(called) where number = 4
update cat c set c.years = 1 order by number desc limit 2
update kitten set years = 5 -- fails
update kitten set years = 5 order by number limit 1 -- fails
update nameless set age = age + 1 where name > 'd'
update described set age = months order by id limit 1
update described set months = 1 -- fails
update cat join pet other on other.id = cat.number + 30 set cat.called = other.kind
delete from kitten where number > 30
delete from cat order by number limit 1
select * from pet
-- case: writes through a view of several tables
create table owner (id int primary key, name varchar(9), city varchar(9))
create table dog (id int primary key, owner_id int, name varchar(9), age int)
insert into owner values (1, 'ann', 'Ely'), (4, 'bob', 'Rye')
insert into dog values (2, 4, 'rex', 1), (6, 1, 'fay', 2), (7, 9, 'odd', 3)
create view kept as select d.id, d.name, d.age, o.name as keeper, o.city, d.owner_id from dog d join owner o on o.id = d.owner_id where d.age < 9
create view housed as select id, age from dog where owner_id in (select id from owner)
create view counted as select owner_id, count(*) n from dog group by owner_id
update kept set age = age + 1, name = concat(name, keeper) where city = 'Rye' or id = 7
update kept k set k.city = 'Bath' where k.id in (select id from dog x where x.age = 2 and x.name = k.name)
insert into kept (id, name, owner_id) values (11, 'new', 1), (14, 'two', 4)
update housed set age = 7 order by id desc limit 1
delete from housed where age = 2
insert into housed values (20, 1)
delete from kept -- fails
update counted set n = 1 -- fails
select * from dog
select * from owner
-- case: upserts that read their query
create table tally (id int primary key, n decimal(8,2), s varchar(9), at datetime)
create table entry (id int primary key, target int, n int unsigned, s varchar(9), at datetime)
create table part (id int, no int, primary key (id, no))
insert into tally values (1, 10, 'a', null), (4, 20, 'b', null)
insert into entry values (4, 1, 5, 'X', '2020-01-01'), (2, 4, 7, null, '2021-01-01'), (6, 1, 1, 'y', null), (7, 9, 2, 'z', null)
insert into part values (1, 1), (1, 2), (4, 1)
insert into tally (id, n) select target, 0 from entry e order by e.id on duplicate key update n = tally.n + e.n / 4, s = if(e.s = 'x', 'was x', tally.s), at = e.at + interval 1 day
select * from tally
insert into tally (id) select * from (select target from entry group by target) g on duplicate key update n = target * 2
insert into tally (id, n) select t, total from (select target t, sum(n) total, max(s) last from entry group by target) g on duplicate key update n = total + 1, s = last
select * from tally
insert into tally (id) values (1), (4), (30) on duplicate key update n = (select avg(n) from entry), s = exists (select 1 from entry where n > 6)
select * from tally
insert into tally (id) values (1), (4) on duplicate key update n = (select count(*) from part where part.id = tally.id)
select * from tally
insert into tally (id) select target from entry e where e.id < 5 on duplicate key update n = (select max(no) + e.id from part where part.no <= e.target)
insert into tally (id) select 1 union select 9 on duplicate key update s = (select min(s) from entry)
select * from tally
-- case: temporary tables from a query
create table sale (id int primary key, day int, cents int not null default 4, who varchar(9))
insert into sale values (1, 1, 10, 'a'), (4, 1, 20, 'b'), (6, 2, 5, null)
create temporary table top as select * from sale order by cents desc limit 2
show columns from top
select * from top
create temporary table once (extra int default 1, primary key (day)) ignore select day, cents from sale order by id
select * from once
create temporary table if not exists once select * from sale
create temporary table twice (primary key (day)) select day from sale -- fails
create temporary table sale with s as (select day from sale) select day, count(*) n from s group by day union select 9, 9
select * from sale
drop table top, nothing -- fails
drop table if exists top, nothing, once
select * from top -- fails
-- case: full-text matches in a gather
create table post (id int primary key, body text, fulltext (body))
create table vote (id int primary key, post_id int)
insert into post values (1, 'green apples'), (4, 'yellow pears'), (6, 'green pears')
insert into vote values (2, 4), (6, 1), (7, 9)
select v.id from vote v join post p on p.id = v.post_id where match (p.body) against ('apples')
select v.id from vote v left join post p on p.id = v.post_id where not match (body) against ('+green' in boolean mode)
select v.id from vote v join post p on p.id = v.post_id where match (body) against ('yellow' in natural language mode) > 0 or v.id = 6
select id, if(match (body) against ('green'), 'y', 'n') from post union select 0, ''
delete from post where match (body) against ('pears') order by id limit 1
select id from post
-- case: the holder of a lock
select is_used_lock('free'), get_lock('mine', 0)
select is_used_lock('mine') = connection_id(), is_used_lock(concat('mi', 'ne')) is null, is_used_lock('free')
-- case: a NULL in an upsert outside strict mode
create table pair (id int primary key, n int, needed varchar(9) not null, k int, unique (id, k), check (k < 100))
create table source (id int primary key)
insert into source values (1), (2), (4)
set sql_mode = ''
insert into pair (id, needed) values (1, 'a'), (2, 'b'), (4, 'c')
insert into pair (id, needed) values (1, 'a'), (4, 'c') on duplicate key update needed = n -- warns
insert into pair (id, needed) values (1, 'a'), (4, null) as new on duplicate key update needed = null, n = length(new.needed) -- warns
insert into pair (id, needed) values (1, 'a'), (4, 'c') on duplicate key update needed = null, k = 100 -- fails
insert into pair (id, needed) values (1, 'a') on duplicate key update needed = null -- fails
insert into pair (id, needed) select id, 'x' from source on duplicate key update needed = null -- fails
insert ignore into pair (id, needed) select id, 'x' from source on duplicate key update needed = null -- warns
replace into pair (n, k, id, needed) values (5, n + 1, 6, null), (7, n + 1, 3, 'y')
select * from pair
-- case: the id of an upsert of several rows
create table tag (id int auto_increment primary key, name varchar(9))
insert into tag values (1, 'a'), (4, 'b')
insert into tag values (1, 'c'), (4, 'd') as new on duplicate key update name = new.name
insert into tag values (4, 'e'), (1, 'f') as new on duplicate key update name = new.name
insert into tag values (1, 'g'), (4, 'e') as new on duplicate key update name = new.name
insert into tag values (1, 'g'), (4, 'e') as new on duplicate key update name = new.name
replace into tag values (1, 'h'), (4, 'i')
insert ignore into tag values (2, 'j'), (4, 'k')
-- case: distinct bits, and names with an emoji
create table flag (id int primary key, one bit, wide bit(64), n int)
insert into flag values (1, 1, 65, 1), (4, 1, 65, 1), (6, 0, 66, 2)
select distinct one, n from flag
select distinct wide, n from flag order by n
select (select count(*) from flag where n <> '😀') + 0, id from flag
-- case: a subquery that reads a column which was just set
create table team (id int primary key, k int, v int, twice int as (k * 2))
create table bill (id int primary key, amount int)
insert into team (id, k, v) values (1, 1, 0), (4, 1, 0)
insert into bill values (1, 5), (4, 6), (6, 7)
update team set k = 4, v = (select amount from bill where bill.id = team.k) where id = 1
update team set k = 6, v = (select count(*) from bill where k = bill.id)
select * from team
-- case: writes through ordered and renaming views
create table team (id int primary key, k int, v int default 3)
create table bill (id int primary key, k int)
insert into team values (1, 1, 10), (2, 1, 20), (4, 2, 40), (6, 3, 60)
insert into bill values (1, 1), (4, 2)
create view best as select id, v from team where k > 0 order by v desc
delete from best limit 1
update best set v = 0 where id > 0 limit 1
update best set v = 1 order by id limit 1
create view swapped as select id, v as k, k as v from team where id in (select k from bill)
update swapped set v = 7 where substring('abcdefghijkl' from k for v) = 'a'
update swapped set v = 8 where trim(leading 2 from k) = '0'
update swapped set k = default(k) where id = 1
select * from team
-- case: an upsert takes the types of its query's columns
create table source (id int primary key, e enum('3','2','1'), f float, y year, at datetime, doc json, s varchar(9), k int)
create table target (id int primary key, s varchar(30), t varchar(30), v int)
insert into source values (1, '3', 1.1, 2020, null, '{"a": "x"}', 'A', 1), (4, '1', 2.2, 1999, null, '{}', 'b', 1)
insert into target values (1, 'a', '', 0), (4, 'c', '', 0)
insert into target (id) select id from source on duplicate key update s = concat(f), v = y, t = e
select * from target
insert into target (id) select id from source on duplicate key update s = ifnull(at, date '2000-01-01'), t = doc->>'$.a'
select * from target
insert into target (id) select distinct k from source on duplicate key update v = v + k
insert into target (id) select id from source on duplicate key update v = (target.t <> source.s)
select * from target
-- case: an average as a double, and the ids of a table from a query
create table mark (id int primary key, k int)
insert into mark values (1, 1), (2, 1), (3, 2), (4, 2), (5, 4), (6, 4)
select avg(k) * 1.0 from mark
select avg(k) * 1e0 from mark
select sqrt(avg(k)), avg(k) >= 7e0 / 3 from mark
create temporary table numbered (n int auto_increment primary key) select id from mark order by id
select last_insert_id()
