-- case: INSERT SELECT in all its forms
insert into empty_one (v, id) select count(*), qty from item where qty is not null group by qty
insert ignore into empty_one select id, 0 from item
replace into empty_one select sale_id - 100, n from sale where n > 1
insert into empty_one select id, qty from item where id > 8 on duplicate key update v = ifnull(values(v), 0) + v
insert into empty_one select id + 100, v from empty_one
insert into empty_one select 500, 1
insert into empty_one select id, id from item where id < 0
insert into empty_one values (600, (select max(n) from sale)), (601, 2)
insert into empty_one set id = 602, v = (select count(*) from item)
insert into empty_one select id + 700, price from item
insert into empty_one select id + 800, tag from item -- fails
insert into empty_one select id from item -- fails
insert into empty_one select sale_id + 391, 0 from sale -- fails
select * from empty_one
insert into note (body) select buyer from sale order by sale_id desc
select last_insert_id(), row_count()
select * from note
-- case: UPDATE and DELETE with subqueries, joins and limits
update item set qty = (select sum(n) from sale where item_id = item.id), price = qty where id < 7
update item i join sale s on s.item_id = i.id and s.n > 2 set i.pad = s.buyer, s.n = 0
update item left join sale on item_id = id set size = 'small' where sale_id is null
update item set qty = qty where id in (select item_id from sale)
update item set qty = 1 where id in (select item_id from sale where n > 100)
update sale set n = n + 1 order by buyer, sale_id limit 4
with best as (select max(price) p from item) update item join best on price = p set tag = 'best'
update item set qty = (select max(qty) from item) -- fails
update sale set n = null where item_id in (select id from item) -- fails
update ignore sale set buyer = repeat('x', 31) where item_id in (select id from item where id = 1)
select * from item
select * from sale
delete from sale where item_id not in (select id from item)
delete s from sale s join item i on i.id = s.item_id where i.id = 1
delete from i, s using item i join sale s on i.id = s.item_id where i.id = 6
delete from account order by credit desc limit 2
delete from account where credit > (select count(*) from item) * 2
select id from item union all select sale_id from sale union all select credit from account
-- case: a shard key set to the value that it has
update item set id = 4, qty = 99 where tag = 'Eclair' and pad = 'b' and price < 1
update item set id = id + 0, qty = 98 where qty = 3
update account set email = 'ANN@example.com' where credit = 10
update sale set sale_id = sale_id * 1
select id, qty from item
select * from account
-- case: a write that fails late is undone everywhere, and alone
create table bounded (id int primary key, v int, check (v < 12))
insert into bounded select id, id - 1 from item
update bounded set v = v + 1 order by id limit 100 -- fails
begin
delete from bounded order by id limit 1
update bounded join item using (id) set v = v + 1 where id in (select id from item order by 1) -- fails
insert into bounded select id + 20, id from item order by id -- fails
savepoint s
delete from bounded order by id desc limit 3
rollback to s
commit
select * from bounded
-- case: triggers, ON UPDATE and a key of two columns
create table line (a int, b varchar(5), v int, doubled int, seen timestamp not null default '2001-01-01' on update current_timestamp, primary key (a, b))
create trigger doubling before update on line for each row set new.doubled = new.v * 2
insert into line (a, b, v) select id, 'x', qty from item
update line set v = 4 where a in (select item_id from sale)
update line set b = concat(b, v) where v is not null order by a desc limit 5
select a, b, v, doubled, seen > '2002-01-01' from line
