//! Every rank adds its number to a sum.
//!
//!     cargo build --release --bins --examples
//!     target/release/tenon run -n 4 -- target/release/examples/hello

fn main() -> tenon::Result<()> {
    let mut world = tenon::connect(tenon::Config::new())?;
    let mut sum = [world.rank() as u64];
    world.all_reduce(&mut sum, tenon::Op::Sum)?;
    println!("rank {} of {}: the ranks add up to {}", world.rank(), world.size(), sum[0]);
    Ok(())
}
