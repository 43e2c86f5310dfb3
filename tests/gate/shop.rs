//! A shop that uses all that a reshard must carry along, with clients whose every write is checked.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread::JoinHandle;

use crate::support::client::Client;
use crate::support::demo::wait_for;

pub const SCHEMA: &[&str] = &[
    "create table product (sku int primary key)",
    "create table customer (id int auto_increment primary key, email varchar(40) not null unique)",
    "create table orders (id int auto_increment primary key, customer_id int not null, quantity int not null default 0, \
     foreign key (customer_id) references customer (id) on delete cascade)",
    "create table item (order_id int, line int, sku int not null, quantity int not null, primary key (order_id, line), \
     foreign key (order_id) references orders (id) on delete cascade, foreign key (sku) references product (sku))",
    "create table remark (order_id int, line int, words text, primary key (order_id, line), \
     foreign key (order_id, line) references item (order_id, line) on delete cascade on update cascade)",
    "create trigger add_up after insert on item for each row update orders set quantity = quantity + new.quantity where id = new.order_id",
    "create trigger double_up after insert on item for each row follows add_up update orders set quantity = quantity * 2 where id = new.order_id",
    "create view buyers as select email, quantity from customer join orders on customer_id = customer.id",
    "create table delivery (id int auto_increment primary key, source varchar(9))",
    "create table log (source varchar(9), amount float, details json, key (source))",
    "create trigger logged after insert on delivery for each row insert into log values (new.source, 0.1, json_object('of', 'it''s'))",
    "create table cart (id int primary key)",
    "create table cart_line (cart_id int, n int, primary key (cart_id, n), \
     foreign key (cart_id) references cart (id) on delete cascade on update cascade)",
    "create procedure check_out(which int) begin insert into delivery (source) values ('call'); \
     delete from cart where id = which - 1; update cart set id = id + 1000000 where id = which; end",
    "create event supply on schedule every 1 second do insert into delivery (source) values ('event')",
    "insert into product values (1), (2)",
];

#[derive(Default)]
struct Shared {
    stops: AtomicBool,
    rounds: [AtomicU64; 2],
}

pub struct Shoppers {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

fn buy(app: &mut Client, round: u64) {
    app.ok("begin");
    app.ok(&format!("insert into customer (email) values ('c{round}')"));
    app.ok("insert into orders (customer_id) values (last_insert_id())");
    let order = app.ok("select last_insert_id()");
    app.ok(&format!("insert into item values ({order}, 1, 1, 1), ({order}, 2, 2, 3)"));
    app.ok(&format!("insert into remark values ({order}, 2, 'fragile')"));
    app.ok("commit");
    app.ok(&format!("update item set line = 3 where order_id = {order} and line = 2"));
    if round % 3 == 2 {
        assert_eq!(
            app.query(format!("delete from customer where email = 'c{}'", round - 2)).affected,
            1
        );
    }
}

fn check_out(app: &mut Client, round: u64) {
    let (first, second) = (2 * round, 2 * round + 1);
    app.ok(&format!("insert into cart values ({first}), ({second})"));
    app.ok(&format!("insert into cart_line values ({first}, 1), ({second}, 1)"));
    app.ok(&format!("call check_out({second})"));
    app.ok("insert into log values ('own', 0.3, null), ('own', 0.3, null), ('OWN', 0.3, '[1.5]')");
    app.ok("delete from log where source = 'own' and details is null limit 1");
    app.ok("update log set source = 'changed' where source = 'own' and details is not null");
}

impl Shoppers {
    /// They go on until a statement fails, which none may.
    pub fn start(clients: [Client; 2]) -> Self {
        let shared = Arc::new(Shared::default());
        let work = clients.into_iter().zip([buy, check_out]).enumerate().map(
            |(number, (mut app, work))| {
                let shared = shared.clone();
                std::thread::spawn(move || {
                    while !shared.stops.load(Ordering::Relaxed) {
                        work(&mut app, shared.rounds[number].load(Ordering::Relaxed));
                        shared.rounds[number].fetch_add(1, Ordering::Relaxed);
                        std::thread::sleep(std::time::Duration::from_millis(25));
                    }
                })
            },
        );
        Self { threads: work.collect(), shared }
    }

    fn rounds(&self) -> [u64; 2] {
        self.shared.rounds.each_ref().map(|own| own.load(Ordering::Relaxed))
    }

    pub fn wait_for_progress(&self, rounds: u64) {
        let before = self.rounds();
        wait_for("the shoppers", || {
            assert!(!self.threads.iter().any(JoinHandle::is_finished), "a client has got an error");
            self.rounds().iter().zip(before).all(|(now, then)| *now >= then + rounds).then_some(())
        });
    }

    /// Stops them, and checks that each of their writes has had its effects once.
    pub fn audit(mut self, app: &mut Client) {
        self.wait_for_progress(3);
        self.shared.stops.store(true, Ordering::Relaxed);
        self.threads.drain(..).for_each(|thread| thread.join().unwrap());
        let [bought, calls] = self.rounds();
        let kept = BTreeSet::from_iter(
            (0..bought)
                .filter(|round| round % 3 != 0 || round + 2 >= bought)
                .map(|round| format!("c{round},10")),
        );
        assert_eq!(
            BTreeSet::from_iter(app.ok("select * from buyers").split(' ').map(String::from)),
            kept
        );
        let kept = kept.len() as u64;
        for (rows, wanted) in [
            ("customer", kept),
            ("orders", kept),
            ("item", 2 * kept),
            ("remark", kept),
            ("remark join item using (order_id, line) where line = 3", kept),
            ("cart_line", calls),
            ("cart join cart_line on cart_id = id where id > 1000000", calls),
            ("delivery where source = 'call'", calls),
            ("log where source = 'call'", calls),
            ("log where source = 'own'", calls),
            ("log where source = 'changed'", calls),
        ] {
            assert_eq!(
                app.ok(&format!("select count(*) from {rows}")),
                wanted.to_string(),
                "{rows}"
            );
        }
        let events = "select count(*), count(*) - (select count(*) from log where source = 'event') from delivery where source = 'event'";
        let before = app.ok(events);
        let after = wait_for("the event", || Some(app.ok(events)).filter(|now| *now != before));
        assert!(after.ends_with(",0"), "{after}");
    }
}

impl Drop for Shoppers {
    fn drop(&mut self) {
        self.shared.stops.store(true, Ordering::Relaxed);
    }
}
