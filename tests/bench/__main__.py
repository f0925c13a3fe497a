"""`make bench`: prints the tables of docs/dev/benchmarks.md."""

import argparse
import itertools
import shutil
import statistics
import sys
from functools import partial

from tests.bench import connections, footprint, mounts, processor
from tests.bench.large import large
from tests.bench.night import CLUSTERS, night
from tests.bench.outage import VICTIMS, outage
from tests.bench.peers import DRAIN, OURS, PEERS, PLAIN, REPLACEMENTS, shut_down
from tests.bench.services import services
from tests.bench.table import heading, row
from tests.bench.watches import watches
from tests.e2e.product import install, package
from tests.e2e.releases import released_package
from tests.lab import Lab, preflight


def compare(lab, agent, options):
    heading(
        *("pods", "replacements", "peer", "median", "of kubelet's", "runs", "CPU agent + server", "graceful pods"),
        *("in order", "ready endpoints left", "dead pod objects"),
    )
    ours = {}
    for pods, replacements in itertools.product(options.pods, options.replacements):
        # `kubectl drain` takes minutes, and no target depends on it.
        peers = [peer for peer in options.peers if peer != PLAIN and (replacements == "start" or peer != DRAIN)]
        rounds = [[shut_down(lab, agent, p, pods, replacements) for p in peers] for _ in range(options.runs)]
        by_peer = dict(zip(peers, zip(*rounds, strict=True), strict=True))
        kubelet = [sample["seconds"] for sample in by_peer.get("kubelet", ())]
        for peer, samples in by_peer.items():
            columns = {name: [sample[name] for sample in samples] for name in samples[0]}
            median = {name: statistics.median(values) for name, values in columns.items()}
            row(
                *(pods, replacements, peer, f"{median['seconds']:.1f} s"),
                f"{median['seconds'] / statistics.median(kubelet):.2f}" if kubelet and peer != "kubelet" else "",
                ", ".join(f"{seconds:.1f}" for seconds in columns["seconds"]),
                f"{median['agent']:.0f} + {median['server']:.0f} s",
                *(min(columns["graceful"]), "yes" if all(columns["in order"]) else "no"),
                *(max(columns["ready endpoints"]), max(columns["dead objects"])),
            )
            if peer == OURS:
                ours[pods, replacements] = median
    phases = {"evict": "evict", "stop k3s": "stop k3s", "stop residents": "remaining pods"}
    heading("pods", "replacements", "signal to cordon", "tier gap", "Ready to uncordoned", *phases.values())
    for case, median in ours.items():
        latencies = (f"{1000 * median[name]:.0f} ms" for name in ("fence", "tier gap", "return"))
        row(*case, *latencies, *(f"{median[f'phase {name}']:.1f} s" for name in phases))


def release(lab, agent, options):
    """The work tree against the last release, taking turns. It has no table in the manual, so it runs on request."""
    packages = {"release": released_package(lab.suite), "work tree": package()}

    def with_package(name, measure):
        lab.start()
        agent.install(packages[name])
        return measure()

    heading(
        "pods", "replacements", "version", "median", "runs", "signal to cordon", "graceful pods", "dead pod objects"
    )
    for pods, replacements in itertools.product(options.pods, options.replacements):
        samples = {name: [] for name in packages}
        for run in range(options.runs):
            for name in sorted(packages, reverse=run % 2):
                samples[name].append(with_package(name, partial(shut_down, lab, agent, OURS, pods, replacements)))
        for name, own in samples.items():
            seconds, fence = ([sample[key] for sample in own] for key in ("seconds", "fence"))
            row(
                *(pods, replacements, name, f"{statistics.median(seconds):.1f} s"),
                ", ".join(f"{each:.1f}" for each in seconds),
                f"{1000 * statistics.median(fence):.0f} ms",
                *(min(sample["graceful"] for sample in own), max(sample["dead objects"] for sample in own)),
            )
    heading("version", "idle with 110 pods")
    for name in packages:
        resident, share = with_package(name, partial(footprint.idle, lab, agent, options.idle_seconds))
        row(name, f"{resident:.1f} MB, {share:.2%} of a core")
        agent.cut_power()
        lab.clear()


def profile(lab, agent, options):
    if not shutil.which("perf"):
        print("The profile is skipped: it needs perf.", file=sys.stderr)
        return
    heading("pods", "replacements", "peer", "power-off", *processor.CONSUMERS, "cores busy")
    file = lab.dir / "perf.data"
    peers = [peer for peer in options.peers if peer not in (DRAIN, PLAIN)]
    for pods, replacements, peer in itertools.product(options.pods, options.replacements, peers):
        seconds = shut_down(lab, agent, peer, pods, replacements, processor.recording(file))["seconds"]
        used = processor.seconds_by_consumer(file).values()
        row(
            *(pods, replacements, peer, f"{seconds:.1f} s"),
            *(f"{each:.1f}" for each in used),
            f"{sum(used) / seconds:.2f}",
        )


def idle(lab, agent, options):
    heading("figure", "measured")
    resident, share = footprint.idle(lab, agent, options.idle_seconds)
    row("idle with 110 pods", f"{resident:.1f} MB, {share:.2%} of a core")
    median, worst = connections.reading_seconds(agent)
    row("reading the connections of 110 pods", f"{1000 * median:.0f} ms, at worst {1000 * worst:.0f} ms")
    agent.cut_power()
    lab.clear()


def costs(lab, agent, options):
    heading("figure", "measured")
    row("power-off of a node with no pods", f"{footprint.empty_node_seconds(lab, agent, options.runs):.2f} s")
    lab.start()
    for command in ("--help", "status"):
        row(f"`{command}`", f"{1000 * footprint.command_seconds(agent, command):.0f} ms")
    row("planning 10,000 unmounts", f"{mounts.measure():.2f} s")
    row("after 1,000 and 10,000 pod changes", " and ".join(f"{size:.1f} MB" for size in footprint.growth(lab, agent)))


def scale(lab, agent, _options):
    heading("pods", "drain", "peak memory", "API requests a pod")
    for count in (110, 550, 1100):
        seconds, peak, requests = footprint.scale(lab, agent, count)
        row(count, f"{seconds:.1f} s", f"{peak:.0f} MB", f"{requests:.2f}")


def parse_arguments(parts):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=[part for part in parts if part != "release"])
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS), help="plain: night and outage only")
    parser.add_argument("--clusters", nargs="+", choices=CLUSTERS, default=list(CLUSTERS), help="for night")
    parser.add_argument("--victims", nargs="+", choices=VICTIMS, default=list(VICTIMS), help="for outage")
    parser.add_argument("--outages", nargs="+", type=int, default=[90], help="in seconds, for watches")
    parser.add_argument("--pods", nargs="+", type=int, default=[22, 110])
    parser.add_argument("--replacements", nargs="+", choices=REPLACEMENTS, default=REPLACEMENTS)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--idle-seconds", type=int, default=60)
    parser.add_argument("--nodes", type=int, default=500, help="for large")
    parser.add_argument("--services", type=int, default=5000, help="for large")
    options = parser.parse_args()
    options.peers = [PEERS[name] for name in options.peers]
    return options


def main():
    on_an_agent = {part.__name__: part for part in (compare, release, profile, idle, costs, scale)}
    on_their_own = {part.__name__: part for part in (night, services, outage, watches)}
    options = parse_arguments([*on_their_own, *on_an_agent, "large"])
    if lacks := preflight.missing():
        sys.exit(" ".join(lacks))
    for name in (name for name in on_their_own if name in options.parts):
        on_their_own[name](options)
    if chosen := [on_an_agent[name] for name in options.parts if name in on_an_agent]:
        with Lab() as lab:
            lab.add("server")
            agent = lab.add("agent")
            lab.start()
            install(agent)
            for part in chosen:
                part(lab, agent, options)
    if "large" in options.parts:
        large(options)


if __name__ == "__main__":
    main()
