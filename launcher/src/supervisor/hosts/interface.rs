//! The network interface through which gloo or NCCL joins the ranks of several hosts.

use crate::{
    failure::{Failure, Name},
    proto::control::{Deployment, Problem},
};
use if_addrs::Interface;
use std::{collections::BTreeSet, net::IpAddr};

const GLOO_VARIABLE: &str = "GLOO_SOCKET_IFNAME";
const NCCL_VARIABLE: &str = "NCCL_SOCKET_IFNAME";

/// For ranks that could not connect to each other, though their launchers did.
pub const UNREACHABLE_HINT: &str = "Every host must reach every other's free TCP ports. Look for a firewall, \
    and for a `GLOO_SOCKET_IFNAME` or `NCCL_SOCKET_IFNAME` that names the wrong interface on any host";

/// The default: the interface that has the address by which the launchers found each other.
pub(super) fn with_address(own: IpAddr) -> Result<String, Failure> {
    let has_address =
        |interface: &Interface| interface.ip() == own || (interface.is_loopback() && own.is_loopback());
    let found = if_addrs::get_if_addrs().unwrap_or_default().into_iter().find(has_address);
    found.map(|interface| interface.name).ok_or_else(|| {
        Failure::new(Name::ShardFailed, format!("no interface has the address {own} any more"))
    })
}

/// Finds a variable that chooses an interface which this host does not have.
pub fn check_interface(deployment: &Deployment) -> Option<Problem> {
    let variable = if deployment.collective == "nccl" { NCCL_VARIABLE } else { GLOO_VARIABLE };
    let value = std::env::var(variable).ok().filter(|value| deployment.hosts > 1 && !value.is_empty())?;
    let usable: BTreeSet<_> = if_addrs::get_if_addrs().ok()?.into_iter().map(|found| found.name).collect();
    let missing = missing_interface(variable, &value, &usable)?;
    let usable = usable.iter().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ");
    Some(Problem {
        kind: "collective".into(),
        subject: variable.into(),
        message: format!(
            "`{variable}` names `{missing}`, but the interfaces with an address on this host are {usable}"
        ),
        hint: format!("Unset `{variable}`: the shards then use the interface that leads to `--master-addr`"),
    })
}

/// gloo needs every name of its list. NCCL needs one of its prefixes, or after `=` one of its whole names.
fn missing_interface<'a>(variable: &str, value: &'a str, usable: &BTreeSet<String>) -> Option<&'a str> {
    if variable == GLOO_VARIABLE {
        return value.split_terminator(',').find(|name| !usable.contains(*name));
    }
    // After `^` the list says which interfaces to avoid.
    if value.starts_with('^') {
        return None;
    }
    let matches = |wanted: &str| {
        // NCCL lets a port follow the name.
        let wanted = wanted.split(':').next().unwrap_or(wanted);
        match value.starts_with('=') {
            true => usable.contains(wanted),
            false => usable.iter().any(|name| name.starts_with(wanted)),
        }
    };
    let list = value.trim_start_matches('=');
    (!list.split_terminator(',').any(matches)).then_some(list)
}

#[test]
fn each_variable_is_read_as_its_library_does() {
    let usable = ["lo".into(), "eth0".into()].into();
    for (variable, value, missing) in [
        (GLOO_VARIABLE, "eth0,lo", None),
        (GLOO_VARIABLE, "eth0,eth1", Some("eth1")),
        (GLOO_VARIABLE, "eth", Some("eth")),
        (NCCL_VARIABLE, "ib,eth", None),
        (NCCL_VARIABLE, "=eth1,eth0", None),
        (NCCL_VARIABLE, "^docker", None),
        (NCCL_VARIABLE, "=eth", Some("eth")),
        (NCCL_VARIABLE, "ib,bond", Some("ib,bond")),
    ] {
        assert_eq!(missing_interface(variable, value, &usable), missing, "{variable}={value}");
    }
}
