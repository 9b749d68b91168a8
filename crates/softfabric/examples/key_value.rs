//! A key-value store whose server does nothing but lend memory: `cargo run -p softfabric --example key_value`.
//!
//! The table is a row of slots, each a key and a value of 8 bytes. A client claims a slot by swapping its key in, and
//! from then on writes, reads or adds to the value. Zero is no key.
//!
//! The server and its three clients are tasks of one thread, through the `tokio` feature.

use softfabric::{Access, Buffer, Connection, Device, Remote, Setup};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const SLOTS: u64 = 64;
const SLOT_BYTES: u64 = 16;
/// The key under which the clients count.
const VISITS: u64 = 1000;

struct Store {
    connection: Connection,
    table: Remote,
    /// Absent while a request has it.
    word: Option<Buffer>,
}

impl Store {
    async fn connect(device: &Device, address: std::net::SocketAddr) -> Result<Self> {
        let connection = device.connect_async(address, Setup::new()).await?;
        let table = Remote::from_bytes(connection.private_data()).ok_or("the server named no table")?;
        Ok(Self { connection, table, word: Some(device.buffer(8)?) })
    }

    /// Finds or claims the key's slot, and gives the place of its value.
    async fn place_of(&mut self, key: u64) -> Result<Remote> {
        for slot in (0..SLOTS).map(|step| (key % SLOTS + step) % SLOTS * SLOT_BYTES) {
            let word = |offset| self.table.part(slot + offset, 8).ok_or("the table is too short");
            if [0, key].contains(&self.connection.compare_swap(word(0)?, 0, key)?.await?) {
                return Ok(word(8)?);
            }
        }
        Err("the table is full".into())
    }

    async fn put(&mut self, key: u64, value: u64) -> Result<()> {
        let (place, mut word) = (self.place_of(key).await?, self.word.take().ok_or("an earlier request failed")?);
        word.copy_from_slice(&value.to_ne_bytes());
        self.word = Some(self.connection.write(word, place)?.await?);
        Ok(())
    }

    async fn get(&mut self, key: u64) -> Result<u64> {
        let (place, word) = (self.place_of(key).await?, self.word.take().ok_or("an earlier request failed")?);
        let word = self.word.insert(self.connection.read(word, place)?.await?);
        Ok(u64::from_ne_bytes(word[..].try_into()?))
    }

    async fn add(&mut self, key: u64, amount: u64) -> Result<u64> {
        let place = self.place_of(key).await?;
        Ok(self.connection.fetch_add(place, amount)?.await? + amount)
    }
}

async fn visit(device: Device, address: std::net::SocketAddr, number: u64) -> Result<Store> {
    let mut store = Store::connect(&device, address).await?;
    // These keys all want the same slot.
    store.put(number * SLOTS, 10 * number).await?;
    for _ in 0..100 {
        store.add(VISITS, 1).await?;
    }
    Ok(store)
}

async fn serve_and_visit() -> Result<()> {
    let device = Device::open()?;
    let table = device.expose((SLOTS * SLOT_BYTES) as usize, Access::ReadWrite)?;
    let listener = device.listen(([127, 0, 0, 1], 0))?;

    let clients = [1, 2, 3].map(|number| tokio::spawn(visit(device.clone(), listener.address(), number)));
    let (mut connections, mut stores) = (Vec::new(), Vec::new());
    for _ in &clients {
        let request = listener.next_request_async().await?;
        connections.push(request.accept(Setup::new().private_data(table.remote().to_bytes()))?);
    }
    for client in clients {
        stores.push(client.await??);
    }

    let mut found = Vec::new();
    for key in [SLOTS, 2 * SLOTS, 3 * SLOTS, VISITS] {
        found.push(stores[0].get(key).await?);
    }
    println!("three values and a count of visits: {found:?}");
    assert_eq!(found, [10, 20, 30, 300]);
    Ok(())
}

fn main() -> Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(serve_and_visit())
}

#[test]
fn clients_that_collide_lose_nothing() -> Result<()> {
    main()
}
