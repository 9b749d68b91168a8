use softfabric::{Buffer, Connection, Remote, Result};

fn change_what_is_being_sent(connection: &mut Connection, mut buffer: Buffer) -> Result<()> {
    connection.send(buffer)?;
    buffer[0] = 1;
    Ok(())
}

fn look_at_what_is_being_received(connection: &mut Connection, buffer: Buffer) -> Result<u8> {
    connection.receive(buffer)?;
    Ok(buffer[0])
}

fn keep_a_slice_across_a_read(connection: &mut Connection, buffer: Buffer, from: Remote) -> Result<u8> {
    let slice = &buffer[..];
    connection.read(buffer, from)?;
    Ok(slice[0])
}

fn free_what_is_being_written(connection: &mut Connection, buffer: Buffer, to: Remote) -> Result<()> {
    connection.write(buffer, to)?;
    drop(buffer);
    Ok(())
}

fn main() {}
