"""The GPU check keeps what its checks printed, however they end."""

import sys

from perf import gpu_check
from perf.gpu_check import Check, Stage


def test_no_result_is_lost_to_a_crash_or_a_hang(tmp_path, capsys):
    def check(name, then):
        return Check(name, ["sh", "-c", f"echo FAILED in {name}; {then}"])

    report = gpu_check.Report(tmp_path)
    reads_log = (
        f"import sys; sys.exit('in hang' not in open({str(tmp_path / 'check.log')!r}).read())"
    )
    stages = [
        Stage([check("crash", "kill -9 $$"), check("hang", "exec sleep 100")], 1),
        Stage([check("late", "true")], 1),
        Stage([Check("last", [sys.executable, "-S", "-c", reads_log])], 100),
    ]
    assert not gpu_check.run(stages, report)
    for text in (capsys.readouterr().out, (tmp_path / "check.log").read_text(), report.summary()):
        for line in ("FAILED in crash", "[crash] failed", "FAILED in hang", "[last] passed"):
            assert line in text
        assert "[hang] ran out of time" in text and "[late] not reached" in text
