"""What the daemon and `plan` cost on a server of a large cluster."""

from tests.bench import crowd, footprint
from tests.bench.peers import settle
from tests.bench.table import heading, row
from tests.e2e.product import cli_json, install, wait_protected
from tests.lab import Lab
from tests.lab.workloads import deploy_reference

PODS = 22
PLANS = 5


def large(options):
    with Lab() as lab:
        server = lab.add("server")
        lab.start()
        install(server)
        deploy_reference(lab, PODS - 2, "server")
        settle()
        heading(f"a server with {PODS} pods, {options.nodes:,} Nodes and {options.services:,} Services", "measured")
        alone = footprint.command_seconds(server, "plan", PLANS)
        row("`plan` before those objects exist", f"{alone:.2f} s")
        crowd.add_services(lab, options.services)
        with crowd.nodes(lab, options.nodes):
            settle()
            row("the daemon that saw them being created", f"{footprint.megabytes(server, 'VmRSS'):.1f} MB")
            # A daemon that starts now gets in whole lists what that one got piecemeal.
            server.sh("systemctl restart k3s-shutdownd")
            wait_protected(server)
            settle()
            resident, share = footprint.at_rest(server, options.idle_seconds)
            row("a daemon that starts among them, idle", f"{resident:.1f} MB, {share:.2%} of a core")
            seconds = footprint.command_seconds(server, "plan", PLANS)
            row("`plan`", f"{seconds:.2f} s, or {seconds - alone:.2f} s more")
            unknowns = [caveat for caveat in cli_json(server, "plan")["caveats"] if "unknown" in caveat]
            assert not unknowns, f"`plan` skipped a part of its work: {unknowns}"
