"""The example alerts, judged by promtool. In each case a node is well for two hours, and then has its trouble."""

import json

import pytest

from tests.lab.product import ROOT
from tests.lab.tools import promtool

FAILED_ADDS = 'failures_total{network="n",verb="ADD",cause="pool-full"}'
REPAIRS = 'repairs_total{network="n"}'
WELL = {
    'build_info{version="1"}': "1+0x240",
    'findings{severity="error"}': "0+0x240",
    'attachments{network="n",state="live"}': "5+0x240",
    'attachments{network="n",state="dead"}': "0+0x240",
    'leaks{network="n"}': "0+0x240",
    'pool_addresses{network="n",pool="p"}': "100+0x240",
    'pool_free_addresses{network="n",pool="p"}': "50+0x240",
    REPAIRS: "9+0x240",
    "metrics_timestamp_seconds": "0+60x240",
    "watch_timestamp_seconds": "0+60x240",
}
STOPPED = "0+60x120 7200+0x120"
# The series that differ from those of a well node, and the alerts that must fire at some time for them.
CASES = {
    "well": ({}, []),
    "errors": ({'findings{severity="error"}': "0+0x120 1+0x120"}, ["NodeUnwell"]),
    "leaks": ({'leaks{network="n"}': "0+0x120 2+0x120"}, ["Leaking"]),
    "a pool fills": ({'pool_free_addresses{network="n",pool="p"}': "50+0x120 5+0x120"}, ["PoolNearlyFull"]),
    "the first ADDs fail between two scrapes": ({FAILED_ADDS: "_x121 6+0x120"}, ["AddsFailing"]),
    "one more ADD fails": ({FAILED_ADDS: "6+0x120 7+0x120"}, ["AddsFailing"]),
    "ADDs failed before the first scrape": ({FAILED_ADDS: "6+0x240"}, []),
    "a CHECK fails": ({FAILED_ADDS.replace("ADD", "CHECK"): "_x121 1+0x120"}, []),
    "one reload": ({REPAIRS: "9+0x120 11+0x120"}, []),
    "a reboot": ({REPAIRS: "9+0x120 0+0x120"}, []),
    "a repair every ten minutes": ({REPAIRS: "9+0x120 9+0.1x120"}, ["RepairsRecurring"]),
    "a conflict": ({'finding{id="address-conflict",severity="warning"}': "_x121 1+0x120"}, ["AddressConflict"]),
    "a proxy, maybe": ({'finding{id="address-conflict",severity="note"}': "_x121 1+0x120"}, []),
    "watch stops": (
        {"watch_timestamp_seconds": STOPPED, "metrics_timestamp_seconds": STOPPED},
        ["WatchStopped", "MetricsStale"],
    ),
    "watch stops beside cron": ({'finding{id="watch-off",severity="note"}': "_x121 1+0x120"}, ["WatchStopped"]),
}


@pytest.mark.parametrize("case", CASES)
def test_each_alert_fires_for_its_trouble_and_for_no_other(tmp_path, case):
    series, alerts = CASES[case]
    inputs = [{"series": f"cni_order_{name}", "values": values} for name, values in (WELL | series).items()]
    fired = 'group by (alertname) (last_over_time(ALERTS{alertstate="firing"}[4h]))'
    samples = [{"labels": f'{{alertname="CniOrder{alert}"}}', "value": 1} for alert in alerts]
    checks = [
        {"expr": fired, "eval_time": "119m", "exp_samples": []},
        {"expr": fired, "eval_time": "240m", "exp_samples": samples},
    ]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": checks}
    path = tmp_path / "alerts.yml"
    path.write_text(json.dumps({"rule_files": [str(ROOT / "deploy/prometheus/cni-order.rules.yml")], "tests": [test]}))

    promtool("test", "rules", path)
