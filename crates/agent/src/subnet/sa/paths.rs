//! Path records. Two ports have a path if the forwarding tables lead both ways, and they share a partition.

use proto::query::Query;
use wire::mad::attributes::{DEFAULT_PKEY, SUBNET_PREFIX};
use wire::mad::records::{EXACTLY, Record, multipath, path, trace};
use wire::mad::{Field, SaStatus};

use super::groups::Groups;
use super::{MAX_RECORDS, Records, port_with_gid, ports_in_service};
use crate::subnet::forwarding::Lane;
use crate::subnet::graph::Subnet;
use crate::subnet::port::pkeys_match;
use crate::subnet::topology::End;

/// About a second, as with opensm's defaults.
pub const PACKET_LIFETIME: u128 = 18;

/// One end of a path. A multicast group has no port.
#[derive(Clone, Copy)]
struct Point {
    port: Option<End>,
    lid: u16,
    gid: u128,
}

impl Point {
    fn of(subnet: &Subnet, port: End) -> Self {
        Self { port: Some(port), lid: subnet[port].address.lid, gid: subnet[port].address.gid_bits() }
    }
}

/// The ports that one side of a query may mean.
fn side(subnet: &Subnet, query: Query<'_>, gid: Field, lid: Field) -> Result<Vec<Point>, SaStatus> {
    let ports = match query.get(gid).map(|gid| (gid, port_with_gid(subnet, gid))) {
        // Only a foreign prefix makes a GID invalid. As with opensm, an unknown GUID just has no paths.
        Some((gid, None)) if (gid >> 64) as u64 != SUBNET_PREFIX && gid >> 120 != 0xff => {
            return Err(SaStatus::InvalidGid);
        }
        Some((_, port)) => Vec::from_iter(port),
        None => ports_in_service(subnet, query.get(lid)),
    };
    let point = |port| {
        let asked = query.get(lid).map(|lid| lid as u16).filter(|lid| subnet[port].address.lids().contains(lid));
        Point { lid: asked.unwrap_or(subnet[port].address.lid), ..Point::of(subnet, port) }
    };
    Ok(ports.into_iter().map(point).collect())
}

/// The fields that depend on the two ends. The P_Key is that of the partition asked for, or else the default one's if they share it.
fn fields_between(subnet: &Subnet, (from, to): (Point, Point), partition: Option<u16>) -> Option<[(Field, u128); 8]> {
    let source = from.port?;
    let hops = match to.port {
        Some(port) => {
            [subnet.walk(source, to.lid, Lane::Data).ok()?.hops, subnet.walk(port, from.lid, Lane::Data).ok()?.hops]
                .concat()
        }
        None => vec![source],
    };
    let shared = |partition| {
        let own = subnet[source].pkeys[subnet[source].index_of(partition)?];
        let far = to.port.filter(|&port| port != source);
        far.is_none_or(|far| subnet[far].pkeys.iter().any(|&its| pkeys_match(own, its))).then_some(own)
    };
    let pkey = partition
        .map_or_else(|| [DEFAULT_PKEY].iter().chain(&subnet[source].pkeys).find_map(|&key| shared(key)), shared)?;
    let ports = || hops.iter().chain(hops.is_empty().then_some(&source)).map(|&exit| &subnet[exit]);
    let slowest = ports().filter_map(|port| port.link).min_by_key(|link| link.megabits_per_second())?;
    let (mtu, lifetime) =
        (ports().map(|port| port.mtu()).min()?.code(), if hops.is_empty() { 0 } else { PACKET_LIFETIME });
    use path::*;
    Some([
        (SLID, from.lid.into()),
        (SGID, from.gid),
        (DLID, to.lid.into()),
        (DGID, to.gid),
        (PKEY, pkey.into()),
        (MTU, mtu.into()),
        (RATE, slowest.rate()),
        (LIFETIME, lifetime),
    ])
}

fn between(subnet: &Subnet, query: Query<'_>, sources: &[Point], destinations: &[Point]) -> Result<Records, SaStatus> {
    use path::*;
    if sources.len() * destinations.len() > MAX_RECORDS {
        return Err(SaStatus::NoResources);
    }
    let selectors = [MTU_SELECTOR, RATE_SELECTOR, LIFETIME_SELECTOR].map(|field| (field, EXACTLY));
    let echoed = [SERVICE_HIGH, SERVICE_LOW, FLOW_LABEL, HOP_LIMIT, TRAFFIC_CLASS, SL]
        .map(|field| (field, query.get(field).unwrap_or(0)));
    let (common, partition) =
        ([&selectors[..], &echoed, &[(REVERSIBLE, 1)]].concat(), query.get(PKEY).map(|key| key as u16));
    let pairs = sources.iter().flat_map(|&from| destinations.iter().map(move |&to| (from, to)));
    let all = pairs.filter_map(|pair| Some(with(&[&common[..], &fields_between(subnet, pair, partition)?].concat())));
    Ok(all.filter(|record| query.matches(record)).collect())
}

pub fn find(subnet: &Subnet, groups: &Groups, query: Query<'_>) -> Result<Records, SaStatus> {
    let destinations =
        match query.get(path::DGID).and_then(|gid| Some(Point { port: None, lid: groups.lid_of(gid)?, gid })) {
            Some(group) => vec![group],
            None => side(subnet, query, path::DGID, path::DLID)?,
        };
    between(subnet, query, &side(subnet, query, path::SGID, path::SLID)?, &destinations)
}

/// Answers a MultiPathRecord.
pub fn among(subnet: &Subnet, mask: u64, asked: &[u8]) -> Result<Records, SaStatus> {
    let multi = Query { kind: Record::PATH, mask, template: asked };
    let counts = multi.get(multipath::SOURCES).zip(multi.get(multipath::DESTINATIONS));
    let (sources, destinations) = counts.ok_or(SaStatus::InsufficientComponents)?;
    let gids = asked.get(multipath::BYTES..multipath::BYTES + 16 * (sources + destinations) as usize);
    let gids = gids.filter(|_| sources != 0 && destinations != 0).ok_or(SaStatus::RequestInvalid)?;
    let point = |bytes| port_with_gid(subnet, Field::at(0, 16).get(bytes)).map(|port| Point::of(subnet, port));
    let points = gids.chunks(16).map(point).collect::<Option<Vec<_>>>().ok_or(SaStatus::InvalidGid)?;

    let (mut template, shared) = (path::with(&[]), multipath::LIFETIME.range().end);
    template[path::RAW.range().start..][..shared].copy_from_slice(&asked[..shared]);
    let mask = mask % (2 * multipath::LIFETIME.mask) * path::RAW.mask;
    let (sources, destinations) = points.split_at(sources as usize);
    let mut records = between(subnet, Query { kind: Record::PATH, mask, template: &template }, sources, destinations)?;
    records.truncate(multi.get(multipath::PATHS).filter(|&most| most != 0).map_or(usize::MAX, |most| most as usize));
    Ok(records)
}

/// One record for each node on a path.
pub fn trace(subnet: &Subnet, query: Query<'_>) -> Result<Records, SaStatus> {
    use trace::*;
    let sides = [(path::SGID, path::SLID), (path::DGID, path::DLID)];
    if !sides.iter().all(|&(gid, lid)| query.has(&[gid]) || query.has(&[lid])) {
        return Err(SaStatus::InsufficientComponents);
    }
    let [sources, destinations] = sides.map(|(gid, lid)| side(subnet, query, gid, lid));
    let (sources, destinations) = (sources?, destinations?);
    between(subnet, query, &sources, &destinations)?.pop().ok_or(SaStatus::NoRecords)?;
    let walked = sources[0]
        .port
        .and_then(|from| subnet.walk(from, destinations[0].lid, Lane::Data).ok())
        .ok_or(SaStatus::NoRecords)?;
    let entries = [None].into_iter().chain(walked.hops.iter().map(|&exit| subnet[exit].cable));
    let record = |(entry, exit): (Option<End>, Option<End>)| {
        let at = entry.or(exit).unwrap_or(walked.arrival);
        let (info, prefix) = (&subnet.node(at).info, subnet[subnet.home(at)].address.prefix);
        let [entry, exit] =
            [entry, exit].map(|end| end.map_or((0, 0), |end| (subnet[end].address.guid.into(), end.port.into())));
        let node = [
            (GID_PREFIX, prefix.into()),
            (NODE_TYPE, info.kind as u128),
            (NODE, info.guid.into()),
            (CHASSIS, info.system_guid.into()),
        ];
        with(&[node, [(ENTRY_GUID, entry.0), (ENTRY_PORT, entry.1), (EXIT_GUID, exit.0), (EXIT_PORT, exit.1)]].concat())
    };
    Ok(entries.zip(walked.hops.iter().copied().map(Some).chain([None])).map(record).collect())
}
