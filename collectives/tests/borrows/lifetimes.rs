//! A buffer outlives its scope, and a handle does not.

use tenon_collectives::{Group, Operation};

fn local_buffer(group: &mut Group) {
    let _ = group.scope(|scope| {
        let mut data = [0u8; 8];
        scope.start(Operation::broadcast(&mut data, 0));
        Ok(())
    });
}

fn returned_handle(group: &mut Group, data: &mut [u8]) {
    let _ = group.scope(|scope| Ok(scope.start(Operation::broadcast(data, 0))));
}

fn smuggled_handle(group: &mut Group, data: &mut [u8]) {
    let mut outside = None;
    let _ = group.scope(|scope| {
        outside = Some(scope.start(Operation::broadcast(data, 0)));
        Ok(())
    });
}

fn main() {}
