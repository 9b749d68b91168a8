use softfabric::{Buffer, Exposed};

fn alias(buffer: Buffer) -> (Buffer, Buffer) {
    (Buffer::clone(&buffer), buffer)
}

fn borrow_what_peers_may_write(memory: &Exposed) -> &[u8] {
    memory
}

fn main() {}
