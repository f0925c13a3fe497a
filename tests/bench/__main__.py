"""`make bench`: prints the tables of docs/performance.md."""

import argparse
import itertools
import shutil
import statistics
import sys
from functools import partial

from tests.bench import footprint, mounts, processor
from tests.bench.peers import PEERS, REPLACEMENTS, shut_down
from tests.e2e.product import install, package
from tests.e2e.releases import released_package
from tests.lab import Lab, preflight


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


def compare(lab, agent, options):
    heading(
        *("pods", "replacements", "peer", "median", "runs", "CPU agent + server", "graceful pods", "in order"),
        *("ready endpoints left", "dead pod objects"),
    )
    ours = {}
    for pods, replacements in itertools.product(options.pods, options.replacements):
        # `kubectl drain` takes minutes, and no target depends on it.
        peers = [peer for peer in options.peers if replacements == "start" or peer != "kubectl drain"]
        rounds = [[shut_down(lab, agent, p, pods, replacements) for p in peers] for _ in range(options.runs)]
        for peer, samples in zip(peers, zip(*rounds, strict=True), strict=True):
            columns = {name: [sample[name] for sample in samples] for name in samples[0]}
            median = {name: statistics.median(values) for name, values in columns.items()}
            row(
                *(pods, replacements, peer, f"{median['seconds']:.1f} s"),
                ", ".join(f"{seconds:.1f}" for seconds in columns["seconds"]),
                f"{median['agent']:.0f} + {median['server']:.0f} s",
                *(min(columns["graceful"]), "yes" if all(columns["in order"]) else "no"),
                *(max(columns["ready endpoints"]), max(columns["dead objects"])),
            )
            if peer == PEERS[0]:
                ours[pods, replacements] = median
    phases = ("evict", "stop k3s", "stop residents")
    heading("pods", "replacements", "signal to fence", "tier gap", "Ready to uncordoned", *phases)
    for case, median in ours.items():
        latencies = (f"{1000 * median[name]:.0f} ms" for name in ("fence", "tier gap", "return"))
        row(*case, *latencies, *(f"{median[f'phase {name}']:.1f} s" for name in phases))


def release(lab, agent, options):
    """The work tree against the last release, taking turns."""
    packages = {"release": released_package(lab.suite), "work tree": package(lab.suite)}

    def with_package(name, measure):
        lab.start()
        agent.install(packages[name])
        return measure()

    heading("pods", "replacements", "version", "median", "runs", "signal to fence", "graceful pods", "dead pod objects")
    for pods, replacements in itertools.product(options.pods, options.replacements):
        samples = {name: [] for name in packages}
        for run in range(options.runs):
            for name in sorted(packages, reverse=run % 2):
                samples[name].append(with_package(name, partial(shut_down, lab, agent, PEERS[0], pods, replacements)))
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
        resident, share = with_package(name, partial(footprint.idle, lab, agent))
        row(name, f"{resident:.1f} MB, {share:.2%} of a core")
        agent.cut_power()
        lab.clear()


def profile(lab, agent, options):
    if not shutil.which("perf"):
        print("The profile is skipped: it needs perf.", file=sys.stderr)
        return
    heading("pods", "replacements", "peer", "power-off", *processor.CONSUMERS, "cores busy")
    file = lab.dir / "perf.data"
    peers = [peer for peer in options.peers if peer != "kubectl drain"]
    for pods, replacements, peer in itertools.product(options.pods, options.replacements, peers):
        seconds = shut_down(lab, agent, peer, pods, replacements, processor.recording(file))["seconds"]
        used = processor.seconds_by_consumer(file).values()
        row(
            *(pods, replacements, peer, f"{seconds:.1f} s"),
            *(f"{each:.1f}" for each in used),
            f"{sum(used) / seconds:.2f}",
        )


def costs(lab, agent, options):
    heading("figure", "measured")
    row("power-off of a node with no pods", f"{footprint.empty_node_seconds(lab, agent, options.runs):.2f} s")
    lab.start()
    for command in ("--help", "status"):
        row(f"`{command}`", f"{1000 * footprint.command_seconds(agent, command):.0f} ms")
    row("planning 10,000 unmounts", f"{mounts.measure():.2f} s")
    resident, share = footprint.idle(lab, agent)
    row("idle with 110 pods", f"{resident:.1f} MB, {share:.2%} of a core")
    agent.cut_power()
    lab.clear()
    row("after 1,000 and 10,000 pod changes", " and ".join(f"{size:.1f} MB" for size in footprint.growth(lab, agent)))


def scale(lab, agent, _options):
    heading("pods", "drain", "peak memory", "API requests a pod")
    for count in (110, 550, 1100):
        seconds, peak, requests = footprint.scale(lab, agent, count)
        row(count, f"{seconds:.1f} s", f"{peak:.0f} MB", f"{requests:.2f}")


def main():
    parts = {part.__name__: part for part in (compare, release, profile, costs, scale)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--pods", nargs="+", type=int, default=[22, 110])
    parser.add_argument("--replacements", nargs="+", choices=REPLACEMENTS, default=REPLACEMENTS)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    if lacks := preflight.missing():
        sys.exit(" ".join(lacks))
    with Lab() as lab:
        lab.add("server")
        agent = lab.add("agent")
        lab.start()
        install(agent)
        for name in options.parts:
            parts[name](lab, agent, options)


if __name__ == "__main__":
    main()
