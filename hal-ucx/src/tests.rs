//! The provider on the real library. Its transports are those that `UCX_TLS` leaves it.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use weftline_hal_core::Rank;
use weftline_hal_support::endpoint_tests::{self, LONG, Memory, Side, message, run};

use super::*;
use crate::context::Use;

fn options(rank: u32) -> EndpointOptions {
    EndpointOptions::new(Rank(rank), 3, [7; 32], Ipv4Addr::LOCALHOST.into())
}

fn three(open: impl Fn(EndpointOptions, &Arc<Memory>) -> Box<dyn Endpoint>) -> Vec<Side> {
    let side = |rank| {
        let memory = Memory::new();
        Side::new(open(options(rank), &memory), memory)
    };
    let mut sides = Vec::from_iter((0..3).map(side));
    endpoint_tests::introduce(&mut sides);
    sides
}

fn on_host() -> Vec<Side> {
    three(|options, _| UcxProvider::any().open(&options).unwrap())
}

/// One thread polls all ranks here, so each would wait in vain for the others to acknowledge its farewell.
fn close_together(sides: Vec<Side>) {
    std::thread::scope(|scope| sides.into_iter().for_each(|side| drop(scope.spawn(|| drop(side)))));
}

#[test]
#[ignore = "needs UCX; `cargo xtask test --backend=ucx` runs it"]
fn the_contract_holds() {
    std::thread::scope(|scope| {
        for (name, test) in endpoint_tests::CONTRACT {
            let thread = std::thread::Builder::new().name(name.into());
            thread.spawn_scoped(scope, move || test(on_host(), 8 << 10)).unwrap();
        }
    });
}

#[test]
#[ignore = "needs UCX; `cargo xtask test --backend=ucx` runs it"]
fn a_sender_runs_only_so_far_ahead() {
    let mut sides = on_host();
    (0..300).for_each(|_| sides[0].send(1, 5, &message(0, 9)));
    sides[0].send(1, 6, &message(0, 9));
    let last = sides[1].receive(Some(0), 6, 9);
    run(&mut sides, |sides| sides[1].completion(last).is_some() && sides[0].finished.len() >= 300);
    assert_eq!(sides[0].finished.len(), 300);
    (0..300).for_each(|_| _ = sides[1].receive(Some(0), 5, 9));
    run(&mut sides, |sides| sides[0].finished.len() == 301);
    close_together(sides);
}

#[test]
#[ignore = "needs UCX; `cargo xtask test --backend=ucx` runs it"]
fn a_peer_that_has_closed_fails_only_the_requests_that_need_it() {
    let mut sides = on_host();
    sides[2].send(0, 5, &message(0, 9));
    sides[0].receive(Some(2), 5, 9);
    run(&mut sides, |sides| sides[0].finished.len() == 1);
    sides.pop();

    sides[1].send(0, 5, &message(1, LONG));
    let receive = sides[0].receive(Some(1), 5, LONG);
    run(&mut sides, |sides| sides[0].completion(receive).is_some());
    // Shared memory notices only that a process has ended.
    if std::env::var("UCX_TLS").is_ok_and(|transports| transports == "tcp") {
        sides[0].receive(Some(2), 5, LONG);
        let (start, endpoint) = (Instant::now(), &mut sides[0].endpoint);
        let error = std::iter::repeat_with(|| {
            assert!(start.elapsed() < Duration::from_secs(60), "the loss goes unreported");
            endpoint.wait(Duration::from_millis(5));
            endpoint.poll(&mut Vec::new()).err()
        });
        assert_eq!(error.flatten().next().unwrap().peer(), Some(Rank(2)));
    }
    close_together(sides);
}

#[test]
#[ignore = "needs UCX; `cargo xtask test --backend=ucx` runs it"]
fn closing_in_the_middle_of_a_message_that_is_too_long_is_harmless() {
    let mut sides = on_host();
    sides[0].send(1, 5, &message(0, 4 << 20));
    sides[0].send(1, 6, &message(0, 9));
    let later = sides[1].receive(Some(0), 6, 9);
    run(&mut sides, |sides| sides[1].completion(later).is_some());
    // The sender makes no more progress, so over TCP the message cannot arrive.
    sides[1].receive(Some(0), 5, 32);
    let sender = sides.remove(0);
    close_together(sides);
    assert_eq!(sender.finished.len(), 1);
}

/// Nothing here has an RDMA NIC, but UCX can still be asked whether it knows the settings for one.
#[test]
#[ignore = "needs UCX; `cargo xtask test --backend=ucx` runs it"]
fn the_settings_for_an_rdma_nic_are_accepted() {
    let fabric = weftline_hal_support::nics::Fabric::InfiniBand;
    let ports =
        vec![RdmaPort { device: "mlx5_0".into(), number: 1, pci_address: String::new(), fabric, speed: 0 }];
    let survey =
        Survey { resources: Resources::parse(""), ports, memory_types: 1, reuses_registrations: true };
    for has_device_memory in [false, true] {
        let mut settings = survey.settings("mlx5_0:1", has_device_memory);
        settings.extend([("NET_DEVICES", "lo".into()), ("TLS", "all".into())]);
        let resources = Context::open(&settings, 3).unwrap().resources().unwrap();
        assert!(resources.has_transport("tcp") && !resources.has_transport("posix"), "{resources}");
    }
}

/// Host memory is declared to be a device's.
#[test]
#[ignore = "needs UCX; `cargo xtask test --backend=ucx` runs it"]
fn device_memory_carries_messages_of_its_own_length_alone() {
    let mut sides = three(|mut options, memory| {
        options.device_memory = Some(memory.as_device_memory());
        UcxProvider::with_device_copies().open(&options).unwrap()
    });
    endpoint_tests::device_memory_and_sources_carry_messages(
        &mut sides,
        &[DeviceMemory::LEAST_MESSAGE.0, LONG],
    );
    sides[0].send(1, 5, &message(0, 32));
    let receive = sides[1].receive(Some(0), 5, LONG);
    run(&mut sides, |sides| sides[1].completion(receive).is_some());
    assert_eq!(sides[1].contents(receive), [0; 32]);
    close_together(sides);

    let refusal = UcxProvider::any().device_memory("ucx", "host").unwrap_err();
    assert!(refusal.to_string().contains("no RDMA NIC"), "{refusal}");
}

#[test]
#[ignore = "needs UCX; `cargo xtask test --backend=ucx` runs it"]
fn a_remote_key_tells_which_domains_have_registered_the_memory() {
    // Shared memory's domain registers nothing, since it can share only what it has allocated.
    let settings = [("TLS", "self,posix".into())];
    let (mut context, mut memory) = (Context::open(&settings, 1).unwrap(), vec![0_u8; LONG]);
    let data = std::ptr::NonNull::from(&mut memory[..]).cast();
    // SAFETY: the context is dropped before the memory.
    unsafe { context.register(data, LONG, sys::UCS_MEMORY_TYPE_HOST, Use::Host) }.unwrap();
    let resources = context.resources().unwrap();
    let is_known = |name| {
        context.is_known_to(resources.domain_of_transport(name).unwrap(), context.region(data, 1).unwrap())
    };
    assert_eq!((is_known("self").unwrap(), is_known("posix").unwrap()), (true, false));
    drop(context);
}

/// This must be the only test in its process, so that it sees the library being loaded.
#[test]
#[ignore = "needs UCX; `cargo xtask test --backend=ucx` runs it"]
fn alone_it_leaves_no_signal_handler_or_memory_hook() {
    let state = || {
        // SAFETY: zeros are valid for both structures, which the calls only fill in. A function's code can be read.
        unsafe {
            let handlers = (1..=libc::SIGSYS).map(|signal| {
                let mut action: libc::sigaction = std::mem::zeroed();
                libc::sigaction(signal, std::ptr::null(), &mut action);
                action.sa_sigaction
            });
            let mut stack: libc::stack_t = std::mem::zeroed();
            libc::sigaltstack(std::ptr::null(), &mut stack);
            let code = [c"mmap", c"munmap", c"mremap", c"madvise", c"shmat", c"shmdt", c"brk", c"sbrk"]
                .map(|name| libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()).cast::<[u8; 16]>().read());
            // This program's own calls go through entries that UCX can also rewrite.
            let entries = std::hint::black_box([libc::mmap as *const (), libc::munmap as *const ()]);
            (Vec::from_iter(handlers), stack.ss_sp, code, entries)
        }
    };
    let before = state();
    assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("libucs"));
    let mut sides = on_host();
    sides[0].send(1, 5, &message(0, LONG));
    sides[1].receive(Some(0), 5, LONG);
    run(&mut sides, |sides| sides[1].finished.len() == 1);
    assert_eq!(state(), before);
    assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("libuct_cma"));
    close_together(sides);
}

/// The resources of a host with two InfiniBand ports, a RoCE port, and one that `UCX_TLS` leaves for set-up alone.
#[test]
fn infiniband_comes_before_roce_and_both_before_tcp() {
    use weftline_hal_support::nics::Fabric::{InfiniBand, Roce};
    let line = |(number, (domain, flags, name))| {
        format!("#      resource {number:<2} :  md {domain:<2} dev {number:<2} flags {flags} {name}\n")
    };
    let listed = [
        (0, "--", "tcp/eth0"),
        (1, "--", "rc_mlx5/mlx5_0:1"),
        (2, "--", "rc_mlx5/mlx5_1:1"),
        (2, "a-", "ud_mlx5/mlx5_1:1"),
        (10, "--", "rc_mlx5/mlx5_2:1"),
        (11, "a-", "ud_mlx5/mlx5_3:1"),
    ];
    let resources = Resources::parse(&String::from_iter(listed.into_iter().enumerate().map(line)));
    assert_eq!(resources.domain("mlx5_2:1"), Some(10));

    let port = |(number, fabric)| RdmaPort {
        device: format!("mlx5_{number}"),
        number: 1,
        pci_address: format!("ffff:0{number}:00.0"),
        fabric,
        speed: 400,
    };
    let ports = Vec::from_iter([Roce, InfiniBand, InfiniBand, InfiniBand].into_iter().enumerate().map(port));
    let names = |ports, filter| {
        let mut options = options(0);
        options.nic_filter = weftline_hal_core::net::NicFilter::new(filter);
        let nics = nic::list(&resources, &nic::usable(&resources, ports), &options);
        nics.map(|nics| Vec::from_iter(nics.into_iter().map(|nic| nic.name)))
    };
    assert_eq!(names(&ports, "").unwrap(), ["mlx5_1:1", "mlx5_2:1"]);
    assert_eq!(names(&ports[..1], "").unwrap(), ["mlx5_0:1"]);
    assert_eq!(names(&ports, "^mlx5_1").unwrap(), ["mlx5_2:1"]);
    assert_eq!(names(&ports, "=mlx5_0:1").unwrap(), ["mlx5_0:1"]);
    assert!(names(&ports, "mlx4").unwrap_err().to_string().contains("none of the NICs mlx5_0:1, mlx5_1:1"));
    assert!(nic::usable(&resources, &ports[3..]).is_empty());

    let survey = Survey {
        ports: nic::usable(&resources, &ports),
        resources,
        memory_types: 3,
        reuses_registrations: true,
    };
    let set = |nic, has_device_memory| {
        let settings = survey.settings(nic, has_device_memory).into_iter().skip(1);
        Vec::from_iter(settings.map(|(name, value)| format!("{name}={value}"))).join(" ")
    };
    assert_eq!(
        set("mlx5_1:1", true),
        "SHM_DEVICES= UD_TIMEOUT=1000000s RNDV_THRESH=8192 RNDV_SCHEME=get_zcopy"
    );
    assert_eq!(set("mlx5_1:1", false), "SHM_DEVICES= UD_TIMEOUT=1000000s ACC_DEVICES= RNDV_THRESH=32768");
    assert_eq!(set("eth0", false), "ACC_DEVICES=");
    assert!(
        survey.resources.can_read_remotely("mlx5_1:1") && !survey.resources.can_read_remotely("mlx5_3:1")
    );
}
