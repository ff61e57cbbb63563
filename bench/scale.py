"""Each command beside many other attachments."""

import hashlib
from functools import partial
from pathlib import Path

from bench.measure import Cost, print_table
from bench.ratios import NOMAD, ONE_PORT, ports
from tests.lab.conflists import wrapped
from tests.lab.host import DATA_DIR, sh

CONFLIST = wrapped(*NOMAD)
ROUNDS = 3


def replaced(text, changes):
    """The text with each key of `changes` replaced by its value, in their order."""
    for old, new in changes.items():
        text = text.replace(old, new)
    return text


def populate(lab, count):
    """Give the host `count` attachments, and return their container IDs.

    They are copies of one real attachment's record, lease, rules and entry in the runtime's cache, each with an address
    and a host port of its own. All name its netns, so all are live.
    """
    model = lab.attached(CONFLIST, runtime=ports(1, first=8080))
    entry = lab.cache(CONFLIST, model, ports(1, first=8080))
    (address,), record = model.addresses(), lab.records()[0].read_text()
    digest = hashlib.sha512(f"net{model.id}".encode()).hexdigest()
    rules = {
        table: [
            line
            for line in sh(f"iptables-save -t {table}").splitlines()
            if digest[:21] in line or f"{address}/" in line
        ]
        for table in ("nat", "filter")
    }
    ids, copies = [model.id], {table: [] for table in rules}
    for number in range(1, count):
        copy_id = hashlib.sha256(f"other {number}".encode()).hexdigest()
        copy_address = f"10.88.{number // 250 + 100}.{number % 250 + 1}"
        copy_digest = hashlib.sha512(f"net{copy_id}".encode()).hexdigest()
        copy_port = 20000 + number
        changes = {
            **{f"{before}8080": f"{before}{copy_port}" for before in ('Port":', 'Port": ', "--dport ", "--dports ")},
            model.id: copy_id,
            address: copy_address,
            digest[:24]: copy_digest[:24],
            digest[:21]: copy_digest[:21],
        }
        path = DATA_DIR / f"attachments/{copy_id}/net@eth0.json"
        path.parent.mkdir(0o700)
        path.write_text(replaced(record, changes))
        Path(replaced(str(entry), changes)).write_text(replaced(entry.read_text(), changes))
        for claims in (DATA_DIR / "addresses" / name for name in (copy_address, f"tcp-{copy_port}")):
            claims.mkdir(0o700, exist_ok=True)
            (claims / hashlib.sha512(f"net/{copy_id}/eth0".encode()).hexdigest()[:32]).symlink_to(path)
        Path("/var/lib/cni/networks/net", copy_address).write_bytes(f"{copy_id}\r\neth0".encode())
        for table, lines in rules.items():
            copies[table] += [replaced(line, changes) for line in lines]
        ids.append(copy_id)
    for table, lines in copies.items():
        sh("iptables-restore --noflush", stdin="\n".join([f"*{table}", *lines, "COMMIT\n"]))
    sh("sync")
    return ids


def commands(lab, ids, meter):
    """Run ADD, DEL, list, GC and cleanup, and yield each one's name with the meter's reading.

    GC and cleanup each have one dead attachment to find among the live ones.
    """
    container = lab.container()
    yield "ADD", meter(partial(lab.add, CONFLIST, container, runtime=ONE_PORT))
    yield "DEL", meter(partial(lab.delete, CONFLIST, container))
    yield "list", meter(partial(lab.cli, "list"))
    valid = [{"containerID": container_id, "ifname": "eth0"} for container_id in ids]
    netconf = {**lab.netconf(CONFLIST), "cniVersion": "1.1.0", "cni.dev/valid-attachments": valid}
    for name, action in (("GC", partial(lab.invoke, "GC", netconf)), ("cleanup", partial(lab.cli, "cleanup"))):
        lab.attached(CONFLIST, runtime=ONE_PORT).destroy()
        yield name, meter(action)
        assert len(lab.records()) == len(ids)


def run(new_lab, options):
    """Measure the commands beside each number of attachments, and print the table."""
    cells = {}
    for size in options.sizes:
        with new_lab() as lab:
            ids = populate(lab, size)
            peaks = dict(commands(lab, ids, lab.peak_megabytes))
            rounds = [dict(commands(lab, ids, lab.measure)) for _ in range(ROUNDS)]
        for name, peak in peaks.items():
            cost = Cost.median([costs[name] for costs in rounds])
            cells.setdefault(name, []).append(
                (name, f"{size:,}", f"{cost.wall:,.0f}", f"{cost.own:,.0f}", f"{cost.children:,.0f}", f"{peak:.0f}")
            )
    header = ("Work", "Beside", "Wall ms", "Our CPU ms", "iptables' and delegates' CPU ms", "Peak MB")
    print_table(header, [row for rows in cells.values() for row in rows])
