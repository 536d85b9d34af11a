//! Our clients and the vendors' SDKs, against the same emulator.

use std::time::Duration;

use sandfan_emulators::Vendor;
use sandfan_testkit::{Project, Sdk, cloud_table, emulate};

use crate::measure::{CONFIG, Target, compare, in_turns, sandfan, seconds, take_branches, watch, write_plan};

/// `bench.py` has the same number.
const TASKS: usize = 20;

pub(crate) fn beside_sdks(rounds: u8) {
    let vendors =
        [(Vendor::E2b, "E2B"), (Vendor::Daytona, "Daytona"), (Vendor::Sprites, "Sprites"), (Vendor::Modal, "Modal")];
    for (vendor, name) in vendors {
        let cloud = emulate(vendor, |options| {
            options.lift_limits();
            options.latency = Duration::from_millis(50);
        });
        let (project, sdk, kind) = (Project::new(), Sdk::find("bench"), name.to_lowercase());
        project.write(CONFIG, format!("[providers.{kind}]\n{}", cloud_table(&cloud)));
        write_plan(&project, &format!("defaults.provider = '{kind}'"), vec!["echo edit >>README".into(); TASKS]);
        let requests = || cloud.traffic().requests as f64;
        let [own, own_requests, own_memory, other, other_requests, other_memory] = in_turns(rounds, || {
            let before = requests();
            let (own, own_memory) = watch(&mut sandfan(&project, &["run", "../plan.toml", "-j", "20"]), 0, drop);
            take_branches(&project, TASKS);
            let (between, mut memory) = (requests(), 0.0);
            let other = seconds(|| memory = sdk.call(&cloud, &format!("on_{kind}")).stdout().trim().parse().unwrap());
            [own, between - before, own_memory, other, requests() - between, memory]
        });
        compare(&format!("20 tasks on emulated {name}"), "s", &own, ("SDK", &other), Target::AtLeast(1.0));
        compare("their requests", "requests", &own_requests, ("SDK", &other_requests), Target::AtLeast(1.0));
        compare("their memory", "MiB", &own_memory, ("SDK", &other_memory), Target::AtLeast(5.0));
    }
}
