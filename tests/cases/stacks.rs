//! Call stacks.

use probe_tests::*;

use crate::programs::SENDER;

case!(the_kernel_stack_by_name, KERNEL.on_arm64(&[SENDER]));
fn the_kernel_stack_by_name(t: &Test) {
    let trace = t.attach("tcp_sendmsg --stack").command(&format!("{SENDER} 5 700")).trace();
    assert_eq!(trace.events().len(), 2);
    for event in trace.events() {
        let names = functions(&event["kstack"]);
        assert_eq!(names[0], "tcp_sendmsg", "{names:?}");
        let callers = ["__sys_sendto", SYSCALL_ENTRY];
        let found: Vec<_> = names.iter().copied().filter(|name| callers.contains(name)).collect();
        assert_eq!(found, callers, "{names:?}");
    }
}

case!(the_kernel_stack_as_text, KERNEL.only(Backend::Bpf));
fn the_kernel_stack_as_text(t: &Test) {
    let output = t.attach("tcp_sendmsg --stack").command(&format!("{SENDER} 5")).output();
    assert_eq!(output.lines_with(SYSCALL_ENTRY).len(), 1, "{output}");
}
