-- case: shards work out parts of aggregates
select sum(qty) / count(*), avg(price) + 1, min(made), max(id), count(tag) from item
select sum(qty) + 1, count(*) + 1, avg(qty) * 2, min(price) from item where id > 100
select i.id, count(*), count(s.n), sum(s.n), avg(s.n), max(s.n) from item i left join sale s on s.item_id = i.id and s.n > 1 group by i.id
select i.size, sum(s.n * 2.5), count(distinct i.id) from item i join sale s on s.item_id = i.id where s.sale_id <> 104 group by i.size having sum(s.n) > 1 order by sum(s.n * 2.5) desc
select i.id, sum(ifnull(s.n, 7)) from item i left join sale s on s.item_id = i.id group by i.id
select count(*) from item i join sale s on s.n = i.qty
select ifnull(sum(s.n * 1.50), 0) from item i join sale s on s.item_id = i.id where i.id = 777
select hex(buyer), sum(n) * 1 from sale group by hex(buyer)
select count(distinct buyer), count(distinct binary buyer), sum(distinct n) from sale
select sum(tag) + 0 from item where id in (9, 10)
select sum(price * 1e0) > 0, count(1) + 0 from item
select id, (select sum(n) from sale where item_id = item.id), (select count(*) + item.id from sale where n = qty) from item
select * from (select item_id, sum(n) total from sale group by item_id) t join item on id = item_id where total > 2
-- case: shards test subqueries on their own rows
select s.sale_id from sale s join item i on i.id = s.item_id where exists (select 1 from item o where o.id = i.id and o.qty > 5)
select s.sale_id from sale s join item i on i.id = s.item_id where i.id not in (select id from item where qty > 5)
select s.sale_id from sale s join item i on i.id = s.item_id where i.id in (select id from item group by id having sum(qty) > 5)
select s.sale_id, i.id from sale s left join item i on i.id = s.item_id where not exists (select 1 from item o where o.id = i.id and o.qty > 5)
select s.sale_id, i.id from sale s left join item i on i.id = s.item_id and i.qty = (select max(o.qty) from item o where o.id = i.id)
select s.sale_id from sale s join item i on i.id = s.item_id where exists (select 1 from item o where o.id = i.id and o.qty > s.n)
select id from item where exists (select 1 from sale where n = qty) or not exists (select * from sale)
select distinct i.size from item i join sale s on s.item_id = i.id
select s.n, a.id from sale s join item a on a.id = s.item_id join item b on b.id = a.id where b.qty > 5
-- case: a join runs on the shard that its first table leads to
select s.*, i.* from sale s join item i on i.id = s.item_id where s.sale_id = 103
select s.*, i.* from sale s join item i on i.id = s.item_id where s.sale_id = 109
select s.sale_id, i.tag from sale s left join item i on i.id = s.item_id where s.sale_id = 107
select s.sale_id, i.tag from sale s left join item i on i.id = s.item_id where s.sale_id = 106
select sum(i.qty) * 2, count(*) from sale s join item i on i.id = s.item_id join item j on j.id = i.id where s.sale_id in (104, 105)
select commerce.item.tag, row_count() * 0 from sale join commerce.item on id = item_id where sale_id = 101
set transaction_read_only = 1
select s.n, i.id from sale s join item i on i.id = s.item_id where s.sale_id = 108
