-- case: partial date join loses rows
create table author (id int primary key, born date)
create table almanac (id int primary key, day date)
set sql_mode = ''
insert into author values (1, '1961-00-00'), (4, '1970-03-08')
insert into almanac values (1, '1970-03-08'), (4, '1961-00-00')
set sql_mode = default
select a.id, m.id from author a join almanac m on m.day = a.born
-- case: zero date join errors
create table draft (id int primary key, sent datetime)
set sql_mode = ''
insert into draft values (1, 0), (4, 0)
set sql_mode = default
select b.id from draft a join draft b on b.sent = a.sent where a.id = 1
-- case: blank enum insert select
create table old_ticket (id int primary key, state enum('open', 'shut'))
create table new_ticket like old_ticket
insert ignore into old_ticket values (1, 'other')
insert into new_ticket select * from old_ticket
select id, state + 0 from new_ticket
-- case: rowid gathered update is lost
create table stall (id int primary key, rent int)
insert into stall values (1, 10), (4, 10)
update stall set rent = 20, _rowid = 2 order by id limit 1
select * from stall
-- case: set var zone gathered delete
create table visit (id int primary key, at timestamp null)
set time_zone = '+00:00'
insert into visit values (1, '2023-09-01 08:00:00'), (4, '2023-09-01 09:00:00')
delete /*+ set_var(time_zone = '+09:00') */ from visit where at < '2023-09-01 12:00:00' limit 10
select id from visit
-- case: set var zone gathered read
create table login (id int primary key, at timestamp null, who int)
set time_zone = '+00:00'
insert into login values (1, '2023-09-01 20:00:00', 7), (4, '2023-09-01 21:00:00', 8)
select /*+ set_var(time_zone = '+09:00') */ count(distinct who) from login where date(at) = '2023-09-02'
-- case: set var select limit
create table pebble (id int primary key)
insert into pebble values (1), (3), (4)
select /*+ set_var(sql_select_limit = 1) */ id from pebble order by id
-- case: random derived table batch tag
create table parcel (id int primary key, batch char(36))
insert into parcel values (1, null), (4, null)
update parcel join (select uuid() as tag) b set parcel.batch = b.tag
select count(distinct batch) from parcel
-- case: random derived table read
create table raffle (id int primary key)
insert into raffle values (1), (2), (3), (4), (5), (6), (7), (8), (9), (10), (11), (12)
select 'won' from raffle join (select 1 + floor(rand() * 12) as n) pick on pick.n = raffle.id
select 'won' from raffle join (select 1 + floor(rand() * 12) as n) pick on pick.n = raffle.id
select 'won' from raffle join (select 1 + floor(rand() * 12) as n) pick on pick.n = raffle.id
select 'won' from raffle join (select 1 + floor(rand() * 12) as n) pick on pick.n = raffle.id
select 'won' from raffle join (select 1 + floor(rand() * 12) as n) pick on pick.n = raffle.id
select 'won' from raffle join (select 1 + floor(rand() * 12) as n) pick on pick.n = raffle.id
select 'won' from raffle join (select 1 + floor(rand() * 12) as n) pick on pick.n = raffle.id
select 'won' from raffle join (select 1 + floor(rand() * 12) as n) pick on pick.n = raffle.id
-- case: seeded rand update repeats
create table card (id int primary key, place double)
insert into card values (1, 0), (3, 0), (4, 0)
update card set place = rand(17)
select count(distinct place) from card
-- case: emoji enum update stores blank
create table vote (id int primary key, face enum('none', '👍'))
insert into vote values (1, 'none'), (4, 'none')
update ignore vote set face = '👍' order by id limit 1
select * from vote
-- case: emoji enum gather errors
create table react (id int primary key, face enum('none', '🎉'))
insert into react values (1, '🎉'), (4, 'none')
select count(distinct face) from react
-- case: padded char key update is lost
create table depot (code char(5) primary key, stock int)
insert into depot values ('n', 1), ('s', 2), ('e', 3), ('w', 4)
set sql_mode = concat(@@sql_mode, ',PAD_CHAR_TO_FULL_LENGTH')
update depot set stock = 0 order by stock limit 2
select sum(stock) from depot
-- case: strict delete limit skips error
create table coupon (id int primary key, code varchar(8))
insert into coupon values (1, 'spring'), (4, '25')
delete from coupon where code = 25 limit 10 -- fails
select count(*) from coupon
-- case: strict update skips division error
create table ratio (id int primary key, a int, b int)
insert into ratio values (1, 6, 0), (4, 6, 2)
update ratio set a = 0 where a / b > 1 order by id -- fails
-- case: default timestamp differs by shard
create table memo (id int primary key, made datetime(6) default current_timestamp(6))
insert into memo (id) values (1), (4)
select count(distinct made) from memo
-- case: now in shard key differs from now in row
create table tick (at datetime(6) primary key, logged datetime(6))
insert into tick values (now(6), now(6))
select at = logged from tick
-- case: split upsert last insert id
create table meter (id int primary key, n int)
insert into meter values (1, 100), (4, 400)
insert into meter values (4, 0), (1, 0) on duplicate key update n = last_insert_id(n + 1)
select last_insert_id()
-- case: new id visible to later value
create table thread (id int auto_increment primary key, root int)
insert into thread values (null, id)
select * from thread
-- case: bare alias after interval misorders
create table loan (id int primary key, day date, term int)
insert into loan values (1, '2023-03-01', 30), (4, '2023-03-02', 1)
select day + interval term day day from loan order by day limit 1
-- case: is used lock is not connection id
select get_lock('nightly', 0)
select is_used_lock('nightly') = connection_id()
-- case: found rows after offset
create table leaf (id int primary key)
insert into leaf values (1), (3), (4)
select 'x' from leaf limit 1 offset 1
select found_rows()
-- case: autocommit variable in gather
create table peg (id int primary key)
insert into peg values (1), (4)
set autocommit = 0
select @@autocommit, count(*) from peg
-- case: view reads temporary table
create table stock (id int primary key)
insert into stock values (1), (4)
create view all_stock as select id from stock
create temporary table stock (id int)
select count(*) from all_stock
-- case: lax multi row null insert
create table guest (id int primary key, name varchar(9) not null)
set sql_mode = ''
insert into guest values (1, null), (4, 'kim')
select * from guest
-- case: ordered delete children first
create table reply (board int, id int, parent int, primary key (board, id), foreign key (board, parent) references reply (board, id))
insert into reply values (1, 1, null), (1, 2, 1)
delete from reply order by id desc
-- case: safe updates indexed join
create table chore (id int primary key, team int, prio int, done int, key (prio))
create table gang (id int primary key)
insert into chore values (1, 4, 1, 0), (4, 1, 2, 0), (3, 9, 3, 0)
insert into gang values (1), (4)
set sql_safe_updates = 1
update chore join gang on gang.id = chore.team set done = 1 where chore.prio = 1
-- case: nested join without brackets
create table shelf (id int primary key)
insert into shelf values (1)
select a.id from shelf a left join shelf b join shelf c on c.id = b.id on b.id = a.id where a.id = 1
-- case: odbc outer join escape
create table rack (id int primary key)
insert into rack values (1)
select a.id from { oj rack a left outer join rack b on b.id = a.id }
-- case: shard key from earlier column
create table seat (id int primary key, aisle int)
insert into seat (aisle, id) values (3, aisle * 100)
select * from seat where id = 300
-- case: json table default on empty
create table item (id int primary key, qty int)
insert into item select * from json_table('[{"i":1}]', '$[*]' columns (i int path '$.i', q int path '$.q' default '1' on empty)) j
-- case: generated column depends on group
create table sale (id int primary key, net int, gross int as (net * 2), buyer int)
insert into sale (id, net, buyer) values (1, 5, 1), (4, 5, 2)
select gross, count(distinct buyer) from sale group by net
-- case: widest row limited update
create table essay (id int primary key, body varchar(16382) not null)
insert into essay values (1, 'a')
update essay set body = 'b' limit 1
-- case: gather of a utf8mb3 column, join
create table town (id int primary key, name varchar(20), twin int) default charset utf8
insert into town values (1, 'Ely', 4), (4, 'Rye', 1)
select a.name, b.name from town a join town b on b.id = a.twin order by a.id
-- case: gathered write to a utf8mb3 column
create table job (id int primary key, state varchar(8), due int) charset utf8mb3
insert into job values (1, 'new', 20), (4, 'new', 10)
update job set state = 'taken' where state = 'new' order by due limit 1
select * from job order by id
-- case: null-safe comparison of a row with an empty subquery
create table pin (id int primary key, x int, y int)
insert into pin values (1, 20, 15), (4, 30, 16)
select id from pin where (7, null) <=> (select 7, y from pin where x = 0)
-- case: error code when the ids are used up
create table slot (id tinyint auto_increment primary key, v int)
insert into slot values (127, 1)
insert into slot (v) values (2) -- fails
-- case: CREATE TEMPORARY TABLE AS SELECT
create table sale (id int primary key, day int, cents int)
insert into sale values (1, 1, 10), (4, 1, 20)
create temporary table daily select day, sum(cents) as cents from sale group by day
select * from daily
-- case: insert through a view
create table pet (id int primary key, kind varchar(8))
create view cat as select id, kind from pet where kind = 'cat'
insert into cat values (4, 'cat')
select * from pet
-- case: an upsert that names a column of its SELECT
create table total (id int primary key, n int)
create table batch (id int primary key, target int, n int)
insert into total values (1, 10)
insert into batch values (4, 1, 5), (2, 6, 7)
insert into total select target, n from batch b on duplicate key update total.n = total.n + b.n
select * from total order by id
-- case: an upsert with a subquery
create table quota (id int primary key, cap int)
create table plan (id int primary key, cap int)
insert into quota values (1, 1)
insert into plan values (2, 30), (4, 50)
insert into quota values (1, 0) on duplicate key update cap = (select max(cap) from plan)
select * from quota
-- case: one DROP for a temporary and an ordinary table
create table kept (id int primary key)
create temporary table passing (id int)
drop table kept, passing
show tables
-- case: full-text search in a subquery
create table post (id int primary key, body text, fulltext (body))
create table vote (id int primary key, post_id int)
insert into post values (1, 'green apples'), (4, 'yellow pears')
insert into vote values (2, 4), (6, 1)
select id from vote where post_id in (select id from post where match (body) against ('pears' in boolean mode))
