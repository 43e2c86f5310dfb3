//! Clients move between the gate's threads, and notice nothing of it.

use std::time::Instant;

use crate::support::client::{Client, integers};
use crate::support::demo::{Demo, wait_for};

/// A client with a variable, a setting and a prepared statement of its own.
struct Busy {
    client: Client,
    statement: [u8; 4],
    number: usize,
}

impl Busy {
    /// Its requests go out together, so the later ones wait in the gate while it moves.
    fn work(&mut self, pause_ms: u64) {
        let sql = format!("select @own, @@div_precision_increment, sleep({pause_ms} / 1000)");
        (0..20).for_each(|_| self.client.send(0x03, sql.as_bytes()));
        for _ in 0..20 {
            self.client.sequence = 1;
            assert_eq!(self.client.reply().text(), format!("{0},{0},0", self.number));
        }
        let reply = self.client.execute(self.statement, 0, &integers(&[1], true)).remove(0);
        assert_eq!((reply.error, reply.rows.len()), (None, 1));
    }
}

#[test]
fn sessions_stay_whole_while_they_move_together_and_apart() {
    let mut demo = Demo::shards(1);
    demo.restart_gate(|config| config.replace("[mysql]", "[mysql]\nthreads = 4"));
    let connect = |number| {
        let mut client = demo.app();
        client.ok(&format!("set @own = {number}, div_precision_increment = {number}"));
        Busy { statement: client.prepare("select ? + @own").unwrap(), client, number }
    };
    let mut all = Vec::from_iter((4..16).map(connect));
    for (clients, threads) in [(12, 1), (1, 4), (12, 1)] {
        let began = Instant::now();
        wait_for(&format!("{threads} threads"), || {
            // One of these pauses gives the gate a load that one thread can carry, on any machine.
            let pause_ms = if clients == 1 { 0 } else { 1 << (began.elapsed().as_secs() % 5) };
            std::thread::scope(|scope| {
                for own in &mut all[..clients] {
                    scope.spawn(move || (0..5).for_each(|_| own.work(pause_ms)));
                }
            });
            (demo.counter("threads_in_use") == threads).then_some(())
        });
        all.iter_mut().for_each(|own| own.work(0));
    }
    assert_eq!(all[0].client.query("show processlist").rows.len(), all.len());
}
