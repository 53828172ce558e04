//! A buffer stays borrowed while a scope has an operation on it.

use tenon_collectives::{Group, Operation};

fn read(group: &mut Group, mut data: Vec<u8>) {
    let _ = group.scope(|scope| {
        let _handle = scope.start(Operation::broadcast(&mut data, 0));
        let _first = data[0];
        Ok(())
    });
}

fn write(group: &mut Group, mut data: Vec<u8>) {
    let _ = group.scope(|scope| {
        let _handle = scope.start(Operation::broadcast(&mut data, 0));
        data[0] = 1;
        Ok(())
    });
}

fn write_while_sent(group: &mut Group, mut data: Vec<u8>) {
    let _ = group.scope(|scope| {
        let _handle = scope.start(Operation::send(&data, 1));
        data[0] = 1;
        Ok(())
    });
}

fn free(group: &mut Group, mut data: Vec<u8>) {
    let _ = group.scope(|scope| {
        let _handle = scope.start(Operation::broadcast(&mut data, 0));
        drop(data);
        Ok(())
    });
}

fn relocate(group: &mut Group, mut data: Vec<u8>) {
    let _ = group.scope(|scope| {
        let _handle = scope.start(Operation::broadcast(&mut data, 0));
        data.reserve(1 << 20);
        Ok(())
    });
}

fn start_twice(group: &mut Group, mut data: Vec<u8>) {
    let _ = group.scope(|scope| {
        let _handle = scope.start(Operation::broadcast(&mut data, 0));
        let _again = scope.start(Operation::broadcast(&mut data, 0));
        Ok(())
    });
}

fn main() {}
