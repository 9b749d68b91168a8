//! Path records. The subnet is a tree, so two ports have one path between them.

use proto::query::Query;
use wire::mad::attributes::{DEFAULT_PKEY, SUBNET_PREFIX};
use wire::mad::records::{EXACTLY, Record, multipath, path, trace};
use wire::mad::{Field, SaStatus};

use super::groups::Groups;
use super::{MAX_RECORDS, Records};
use crate::subnet::sma::MTU_4096;
use crate::subnet::topology::Topology;

pub const RATE_100_GBPS: u128 = 16;
/// About a second, as with opensm's defaults.
pub const PACKET_LIFETIME: u128 = 18;

/// A LID and its GID.
type Point = (u16, u128);

/// Only a foreign prefix makes a GID invalid. As with opensm, an unknown GUID just has no paths.
fn port_with(topology: &Topology, gid: u128) -> Result<Option<u16>, SaStatus> {
    if (gid >> 64) as u64 == SUBNET_PREFIX || gid >> 120 == 0xff {
        Ok(topology.lid_of(gid))
    } else {
        Err(SaStatus::InvalidGid)
    }
}

/// The ports that one side of a query may mean.
fn side(topology: &Topology, query: Query<'_>, gid: Field, lid: Field) -> Result<Vec<Point>, SaStatus> {
    let lids: Vec<_> = match (query.get(gid), query.get(lid)) {
        (Some(gid), _) => port_with(topology, gid)?.into_iter().collect(),
        (None, Some(lid)) => Some(lid as u16).filter(|&lid| topology.has(lid)).into_iter().collect(),
        (None, None) => topology.lids().collect(),
    };
    Ok(lids.into_iter().map(|lid| (lid, topology.gid(lid))).collect())
}

fn between(query: Query<'_>, sources: &[Point], destinations: &[Point]) -> Result<Records, SaStatus> {
    use path::*;
    if sources.len() * destinations.len() > MAX_RECORDS {
        return Err(SaStatus::NoResources);
    }
    let selectors = [MTU_SELECTOR, RATE_SELECTOR, LIFETIME_SELECTOR].map(|field| (field, EXACTLY));
    let echoed = [SERVICE_HIGH, SERVICE_LOW, FLOW_LABEL, HOP_LIMIT, TRAFFIC_CLASS];
    let echoed = echoed.map(|field| (field, query.get(field).unwrap_or(0)));
    let link = [(MTU, MTU_4096), (RATE, RATE_100_GBPS), (REVERSIBLE, 1), (PKEY, DEFAULT_PKEY.into())];
    let common = with(&[&selectors[..], &echoed, &link].concat());
    let record = |&(slid, sgid): &Point, &(dlid, dgid): &Point| {
        let lifetime = if slid == dlid { 0 } else { PACKET_LIFETIME };
        let mut record = common.clone();
        let own = [(SLID, slid.into()), (SGID, sgid), (DLID, dlid.into()), (DGID, dgid), (LIFETIME, lifetime)];
        own.into_iter().for_each(|(field, value)| field.set(&mut record, value));
        record
    };
    let all = sources.iter().flat_map(|from| destinations.iter().map(|to| record(from, to)));
    Ok(all.filter(|record| query.matches(record)).collect())
}

pub fn find(topology: &Topology, groups: &Groups, query: Query<'_>) -> Result<Records, SaStatus> {
    let destinations = match query.get(path::DGID).and_then(|gid| Some((groups.lid_of(gid)?, gid))) {
        Some(group) => vec![group],
        None => side(topology, query, path::DGID, path::DLID)?,
    };
    between(query, &side(topology, query, path::SGID, path::SLID)?, &destinations)
}

/// Answers a MultiPathRecord.
pub fn among(topology: &Topology, mask: u64, asked: &[u8]) -> Result<Records, SaStatus> {
    let multi = Query { kind: Record::PATH, mask, template: asked };
    let counts = multi.get(multipath::SOURCES).zip(multi.get(multipath::DESTINATIONS));
    let (sources, destinations) = counts.ok_or(SaStatus::InsufficientComponents)?;
    let gids = asked.get(multipath::BYTES..multipath::BYTES + 16 * (sources + destinations) as usize);
    let gids = gids.filter(|_| sources != 0 && destinations != 0).ok_or(SaStatus::RequestInvalid)?;
    let point = |bytes| {
        let gid = Field::at(0, 16).get(bytes);
        topology.lid_of(gid).map(|lid| (lid, gid)).ok_or(SaStatus::InvalidGid)
    };
    let points = gids.chunks(16).map(point).collect::<Result<Vec<_>, _>>()?;

    let (mut template, shared) = (path::with(&[]), multipath::LIFETIME.range().end);
    template[path::RAW.range().start..][..shared].copy_from_slice(&asked[..shared]);
    let mask = mask % (2 * multipath::LIFETIME.mask) * path::RAW.mask;
    let (sources, destinations) = points.split_at(sources as usize);
    let mut records = between(Query { kind: Record::PATH, mask, template: &template }, sources, destinations)?;
    records.truncate(multi.get(multipath::PATHS).filter(|&most| most != 0).map_or(usize::MAX, |most| most as usize));
    Ok(records)
}

/// One record for each node on a path.
pub fn trace(topology: &Topology, query: Query<'_>) -> Result<Records, SaStatus> {
    use trace::*;
    let sides = [(path::SGID, path::SLID), (path::DGID, path::DLID)];
    if !sides.iter().all(|&(gid, lid)| query.has(&[gid]) || query.has(&[lid])) {
        return Err(SaStatus::InsufficientComponents);
    }
    let [sources, destinations] = sides.map(|(gid, lid)| side(topology, query, gid, lid));
    let found = between(query, &sources?, &destinations?)?.pop().ok_or(SaStatus::NoRecords)?;
    let [from, to] = [path::SLID, path::DLID].map(|field| field.get(&found) as u16);
    let hops = topology.route(from, to).map(|entered| {
        let (lid, guid) = (entered.lid, u128::from(topology.port_address(entered.lid).guid));
        let entry = if lid == from { (0, 0) } else { (guid, entered.port) };
        let exit = topology.exit(lid, to).filter(|_| lid != to).map_or((0, 0), |port| (guid, port));
        let node =
            [(GID_PREFIX, SUBNET_PREFIX.into()), (NODE_TYPE, Topology::node_type(lid)), (NODE, guid), (CHASSIS, guid)];
        with(
            &[
                node,
                [(ENTRY_GUID, entry.0), (ENTRY_PORT, entry.1.into()), (EXIT_GUID, exit.0), (EXIT_PORT, exit.1.into())],
            ]
            .concat(),
        )
    });
    Ok(hops.collect())
}
