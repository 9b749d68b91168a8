//! A key-value store whose server does nothing but lend memory: `cargo run -p softfabric --example key_value`.
//!
//! The table is a row of slots, each a key and a value of 8 bytes. A client claims a slot by swapping its key in, and
//! from then on writes, reads or adds to the value. Zero is no key.

use softfabric::{Access, Buffer, Connection, Device, Remote, Setup};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const SLOTS: u64 = 64;
const SLOT_BYTES: u64 = 16;

struct Store {
    connection: Connection,
    table: Remote,
    /// Absent while a request has it.
    word: Option<Buffer>,
}

impl Store {
    fn connect(device: &Device, address: std::net::SocketAddr) -> Result<Self> {
        let connection = device.connect(address, Setup::new())?;
        let table = Remote::from_bytes(connection.private_data()).ok_or("the server named no table")?;
        Ok(Self { connection, table, word: Some(device.buffer(8)?) })
    }

    /// Finds or claims the key's slot, and gives the place of its value.
    fn place_of(&mut self, key: u64) -> Result<Remote> {
        for slot in (0..SLOTS).map(|step| (key % SLOTS + step) % SLOTS * SLOT_BYTES) {
            let word = |offset| self.table.part(slot + offset, 8).ok_or("the table is too short");
            if [0, key].contains(&self.connection.compare_swap(word(0)?, 0, key)?.wait()?) {
                return Ok(word(8)?);
            }
        }
        Err("the table is full".into())
    }

    fn put(&mut self, key: u64, value: u64) -> Result<()> {
        let (place, mut word) = (self.place_of(key)?, self.word.take().ok_or("an earlier request failed")?);
        word.copy_from_slice(&value.to_ne_bytes());
        self.word = Some(self.connection.write(word, place)?.wait()?);
        Ok(())
    }

    fn get(&mut self, key: u64) -> Result<u64> {
        let (place, word) = (self.place_of(key)?, self.word.take().ok_or("an earlier request failed")?);
        let word = self.word.insert(self.connection.read(word, place)?.wait()?);
        Ok(u64::from_ne_bytes(word[..].try_into()?))
    }

    fn add(&mut self, key: u64, amount: u64) -> Result<u64> {
        let place = self.place_of(key)?;
        Ok(self.connection.fetch_add(place, amount)?.wait()? + amount)
    }
}

fn main() -> Result<()> {
    const VISITS: u64 = 1000;
    let device = Device::open()?;
    let table = device.expose((SLOTS * SLOT_BYTES) as usize, Access::ReadWrite)?;
    let listener = device.listen(([127, 0, 0, 1], 0))?;

    std::thread::scope(|scope| {
        let client = |number: u64| -> Result<Store> {
            let mut store = Store::connect(&device, listener.address())?;
            // These keys all want the same slot.
            store.put(number * SLOTS, 10 * number)?;
            (0..100).try_for_each(|_| store.add(VISITS, 1).map(drop))?;
            Ok(store)
        };
        let clients = [1, 2, 3].map(|number| scope.spawn(move || client(number)));
        let accept = |_| listener.next_request()?.accept(Setup::new().private_data(table.remote().to_bytes()));
        let _connections = clients.iter().map(accept).collect::<softfabric::Result<Vec<_>>>()?;

        let stores = clients.into_iter().map(|client| client.join().expect("a client does not panic"));
        let mut store = stores.collect::<Result<Vec<_>>>()?.remove(0);
        let found = [store.get(SLOTS)?, store.get(2 * SLOTS)?, store.get(3 * SLOTS)?, store.get(VISITS)?];
        println!("three values and a count of visits: {found:?}");
        assert_eq!(found, [10, 20, 30, 300]);
        Ok(())
    })
}

#[test]
fn clients_that_collide_lose_nothing() -> Result<()> {
    main()
}
