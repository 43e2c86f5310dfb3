-- case: merges of every kind of value
select id, made from item order by made desc, id
select id from item order by price * 1e0, id
select id from item order by timediff(made, '2024-02-01'), id desc limit 5
select id, pad from item order by pad desc, 1
select id from item order by concat(pad, tag), id
select id from item order by doc->'$.k' is null, id
select -qty as qty, id from item order by qty, id
select qty + 1 as more, id from item order by more * 2, id
select * from item order by qty, id limit 2, 5
select distinct qty from item order by 1 desc limit 3
select size, avg(price), min(made), max(qty), count(qty) from item group by size having count(*) > 1 order by avg(price)
select /*+ set_var(div_precision_increment = 2) */ qty > 4 as many, sum(distinct id), avg(price) from item group by many order by count(*), many
select year(made) y, sum(price * qty) from item group by y order by y limit 3
select count(distinct id), sum(price / 3), std(qty) is null, bit_or(qty) from item
select id, count(*) from item group by id having id > 3 order by id desc limit 2
select id, (select count(*) from item b where b.id = item.id) from item order by id
select count(*) from (select * from item where qty > 1) d
select (select max(i.qty)) from item i
-- case: mistakes get MySQL's errors
select nothing from item order by id -- fails
select id from item order by nothing -- fails
select tag, count(*) from item group by size -- fails
select id from item join sale on nothing = id -- fails
select id from item a join item b on a.qty = b.qty -- fails
select (select id from item) -- fails
select * from item join nowhere -- fails
-- case: outer joins keep the rows that a filter would turn into NULLs
select id from item left join sale on item_id = id where sale_id is null order by 1
select id, n from item left join sale on item_id = id where ifnull(n, 9) > 3 order by 1, 2
select id, n from item left join sale on item_id = id and qty > 5 and n > 1 order by 1, 2
select id, sale_id from item right join sale on item_id = id where not qty <=> 3 order by 2
select a.id, s.n, b.id from item a left join (sale s join item b on b.qty = s.n) on s.item_id = a.id order by 1, 2, 3
select * from item natural join (select n qty, sale_id from sale) d order by id, sale_id
select * from item join (select item_id id, n from sale) d using (id) where id > 1 and n < 5 order by 1, n
select id from item where (select count(*) from sale where n = 1 and item_id = 6) and id < 4 order by 1
select id from item where id = 6 and tag not in (select buyer from (select * from sale order by n, sale_id limit 8) d where n * 2 = 3)
-- case: names stay as they were written
select commerce.item.id, commerce.sale.* from commerce.item join commerce.sale on item_id = id order by 2
select (select max(n) from sale force index (item_id)), ( select  min(id) from item ) + 1
select * from (select (select count(*) from sale), id from item) d order by id
select i.tag, count(*), connection_id() > 0 from item i join sale on item_id = i.id group by i.id order by i.id
(select id from item order by id limit 2) union all (table sale order by 1 limit 0) -- fails
select * from (table sale order by n, sale_id limit 3) d order by 1
select qty from item union select n from sale order by 1 limit 3
select qty from item intersect select n from sale order by 1
select qty from item except select n from sale order by 1
-- case: common table expressions, used once, twice and by themselves
with a as (select id, qty from item), b as (select x.id from a x join a y on x.qty = y.id) select * from b, b c where b.id < c.id order by 1, 2
with recursive chain (id, depth) as (select id, 0 from item where id = 1 union all select i.qty, depth + 1 from chain join item i using (id) where depth < 5) select * from chain where depth <= (select max(depth) from chain) order by depth
with item as (select id + 1 id from item) select count(*) from item a join item b using (id)
with recursive n (i) as (select 1 union all select i + 1 from n where i < 5) select i, (select count(*) from sale where sale.n = i) from n order by 1
select id, d.* from item, lateral (select max(n) m from sale where item_id = id) d order by 1
select id, k from item, json_table(doc, '$.k[*]' columns (k int path '$')) j join sale on n = k order by 1, 2
-- case: a gather sees the session
set @least = 3, time_zone = '+05:45', sql_select_limit = 4, sql_mode = 'ANSI_QUOTES,NO_BACKSLASH_ESCAPES,ONLY_FULL_GROUP_BY'
select "id", from_unixtime(n), '\' from item join sale on item_id = id where qty >= @least order by 1, 2
select tag is null, count(*) from item group by qty, 1 order by qty
set @total = (select sum(n) from sale), @most = (select max(price) from item)
select max(qty) from item into @top
select @total, @most, @top
select count(distinct now(6)), count(*) from item a, item b where a.made < now()
set names latin1
select tag from item where id in (select item_id from sale) order by id
-- case: views
create view stock as select id, tag, qty * price as worth from item where qty > 0
create view top (k, total) as select item_id, sum(n) from sale group by item_id
create view nested as select s.id, total from stock s join top on k = s.id
select * from stock where id = 6
select * from stock order by worth desc, id limit 3
select commerce.top.k, total from commerce.top where total = (select max(total) from top) order by 1
select a.id, b.total from nested a join nested b on a.total <= b.total order by 1, 2
create view odd as select id, '😀é' as face, _binary'a' = 'A' as same, 'it''s \\' as quoted, 0x41 + 0 as n from item with check option
select * from odd order by id limit 1
delete from sale where item_id in (select id from stock where worth > 20)
select count(*) from sale
-- case: a transaction reads its own writes, and a read-only one may gather
begin
insert into sale values (200, 2, 'new', 7), (201, 4, 'new', 8)
select id, sum(n) from item join sale on item_id = id group by id order by id
select n from sale order by n desc limit 2 for update
select id from item join sale on item_id = id where n > 6 order by 1 for update of item nowait
rollback
start transaction read only
select count(*) from item join sale on item_id = id
commit
set autocommit = 0
select count(*) from item join sale on item_id = id
select max(id) from item
rollback
set autocommit = 1
lock tables item write, sale read
select count(*) from item join sale on item_id = id
update item set qty = 1 order by id limit 5 -- warns
select sum(qty) from item
unlock tables
-- case: temporary tables and SQL's PREPARE
create temporary table wanted (id int primary key, label varchar(5))
insert into wanted values (1, 'x'), (4, 'y')
insert into wanted select sale_id, buyer from sale where n > 3
select label, tag from wanted left join item using (id) order by id
update item join wanted using (id) set pad = label
delete wanted from wanted join item using (id) where qty = 7
prepare p from 'select pad, label from item left join wanted using (id) where id < ? order by id'
set @below = 6
execute p using @below
-- case: every type crosses unchanged
create table kinds (id int primary key, f float, d double, e double(7,2), b bit(9), y year, t time(2), s set('a','b'), ts timestamp(3) null, bin binary(3), l varchar(5) character set latin1, u bigint unsigned, z int(4) zerofill, j json, g point, tx text, hidden int invisible, twice int as (id * 2))
insert into kinds (id, f, d, e, b, y, t, s, ts, bin, l, u, z, j, g, tx, hidden) values (1, 1.2345678, 1.2345678901234567e-100, 1.1, b'100000001', 0, '-838:59:59', 'a,b', '2024-03-10 02:30:00.125', 0x00ff, 'é', 18446744073709551615, 7, json_object('a "b', json_array(1.50, 0.1e0 + 0.2e0, 123456789012345678901234567890)), point(1, 2), '😀\0\\', 5), (4, 16777217, -1.7976931348623157e308, null, 0, 2155, '00:00:00.01', '', null, '', '', 0, 12345, 'null', null, '', 6)
set time_zone = '-08:00'
select a.*, a.f * 1e0, b.hidden from kinds a join kinds b on a.id <> b.id order by a.id
select id from kinds order by f, d, b, y, t, s, ts, bin, l, u
select id from kinds order by t desc
create table kinds2 like kinds
insert into kinds2 (id, f, d, e, b, y, t, s, ts, bin, l, u, z, j, g, tx) select id + 1, f, d, e, b, y, t, s, ts, bin, l, u, z, j, g, tx from kinds
update kinds2 a join kinds b on a.id <> b.id + 1 set a.f = b.f, a.ts = b.ts, a.j = b.j, a.b = b.b, a.y = b.y
select *, f * 1e0 from kinds2 order by id
-- case: hints and long names outlast an edit
select /*+ SET_VAR(div_precision_increment=1) */ row_count() * 0, 1/3
select count(*) from (select concat(row_count(), 'a text that makes the name of this column longer than sixty-four characters')) d
