//! Getting rid of the handle does not end the borrow.

use tenon_collectives::{Group, Operation};

fn write_after_forget(group: &mut Group, mut data: Vec<u8>) {
    let _ = group.scope(|scope| {
        std::mem::forget(scope.start(Operation::broadcast(&mut data, 0)));
        data[0] = 1;
        Ok(())
    });
}

fn free_after_forget(group: &mut Group, mut data: Vec<u8>) {
    let _ = group.scope(|scope| {
        std::mem::forget(scope.start(Operation::broadcast(&mut data, 0)));
        drop(data);
        Ok(())
    });
}

fn read_after_drop(group: &mut Group, mut data: Vec<u8>) {
    let _ = group.scope(|scope| {
        drop(scope.start(Operation::broadcast(&mut data, 0)));
        let _first = data[0];
        Ok(())
    });
}

fn main() {}
