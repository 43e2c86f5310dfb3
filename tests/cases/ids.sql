-- case: used-up ids in each integer type
create table signed_tinyint (id tinyint auto_increment primary key, v int)
insert into signed_tinyint values (127, 1)
insert into signed_tinyint (v) values (2) -- fails
insert into signed_tinyint (v) values (3), (4), (5) -- fails
create table unsigned_tinyint (id tinyint unsigned auto_increment primary key, v int)
insert into unsigned_tinyint values (255, 1)
insert into unsigned_tinyint (v) values (2) -- fails
insert into unsigned_tinyint (v) values (3), (4), (5) -- fails
create table signed_smallint (id smallint auto_increment primary key, v int)
insert into signed_smallint values (32767, 1)
insert into signed_smallint (v) values (2) -- fails
insert into signed_smallint (v) values (3), (4), (5) -- fails
create table unsigned_smallint (id smallint unsigned auto_increment primary key, v int)
insert into unsigned_smallint values (65535, 1)
insert into unsigned_smallint (v) values (2) -- fails
insert into unsigned_smallint (v) values (3), (4), (5) -- fails
create table signed_mediumint (id mediumint auto_increment primary key, v int)
insert into signed_mediumint values (8388607, 1)
insert into signed_mediumint (v) values (2) -- fails
insert into signed_mediumint (v) values (3), (4), (5) -- fails
create table unsigned_mediumint (id mediumint unsigned auto_increment primary key, v int)
insert into unsigned_mediumint values (16777215, 1)
insert into unsigned_mediumint (v) values (2) -- fails
insert into unsigned_mediumint (v) values (3), (4), (5) -- fails
create table signed_int (id int auto_increment primary key, v int)
insert into signed_int values (2147483647, 1)
insert into signed_int (v) values (2) -- fails
insert into signed_int (v) values (3), (4), (5) -- fails
create table unsigned_int (id int unsigned auto_increment primary key, v int)
insert into unsigned_int values (4294967295, 1)
insert into unsigned_int (v) values (2) -- fails
insert into unsigned_int (v) values (3), (4), (5) -- fails
create table signed_bigint (id bigint auto_increment primary key, v int)
insert into signed_bigint values (9223372036854775807, 1)
insert into signed_bigint (v) values (2) -- fails
insert into signed_bigint (v) values (3), (4), (5) -- fails
create table unsigned_bigint (id bigint unsigned auto_increment primary key, v int)
insert into unsigned_bigint values (18446744073709551615, 1)
insert into unsigned_bigint (v) values (2) -- fails
insert into unsigned_bigint (v) values (3), (4), (5) -- fails
-- case: ids that run out within a statement
create table slot (id tinyint auto_increment primary key, v int)
insert into slot values (125, 1)
insert into slot (v) values (3), (4), (5) -- fails
select * from slot
create table given (id int auto_increment primary key, v int)
insert into given values (2147483647, 1), (null, 2) -- fails
select * from given
-- case: the last id of a type
create table slot (id tinyint auto_increment primary key, v int)
insert into slot values (126, 1)
insert into slot (v) values (2)
insert into slot (v) values (2) -- fails
select * from slot
create table wide (id bigint unsigned auto_increment primary key, v int)
insert into wide values (18446744073709551613, 1)
insert into wide (v) values (2)
insert into wide (v) values (2) -- fails
select * from wide
-- case: used-up ids with auto_increment_increment
create table slot (id tinyint auto_increment primary key, v int)
insert into slot values (127, 1)
create table near (id tinyint auto_increment primary key, v int)
insert into near values (125, 1)
create table few (id tinyint auto_increment primary key, v int)
insert into few values (115, 1)
create table wide (id bigint unsigned auto_increment primary key, v int)
insert into wide values (18446744073709551615, 1)
set auto_increment_increment = 10
insert into slot (v) values (2) -- fails
insert into slot (v) values (3), (4), (5) -- fails
insert into near (v) values (2) -- fails
insert into few (v) values (3), (4), (5) -- fails
insert into wide (v) values (2) -- fails
set auto_increment_offset = 7
insert into slot (v) values (2) -- fails
insert into slot (v) values (3), (4), (5) -- fails
set auto_increment_increment = 2, auto_increment_offset = 2
insert into slot (v) values (2) -- fails
set auto_increment_offset = 1
insert into slot (v) values (2) -- fails
