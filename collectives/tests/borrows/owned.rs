//! A request can be leaked, so it takes its buffer and cannot borrow one.

use tenon_collectives::{Group, Operation};

fn read(group: &mut Group, data: Vec<u8>) {
    let _request = group.start(Operation::broadcast(data, 0));
    let _first = data[0];
}

fn write(group: &mut Group, mut data: Vec<u8>) {
    let _request = group.start(Operation::broadcast(data, 0));
    data[0] = 1;
}

fn free(group: &mut Group, data: Vec<u8>) {
    let _request = group.start(Operation::broadcast(data, 0));
    drop(data);
}

fn borrowed(group: &mut Group, data: &mut [u8]) {
    let _request = group.start(Operation::broadcast(data, 0));
}

fn main() {}
