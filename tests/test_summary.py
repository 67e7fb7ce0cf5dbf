"""The library speaks only through its logger, and keeps its cache small and private."""

import logging
import os
import sys

import xguard
from xguard import cache as kept
from xguard.summary import announce


def test_summaries_go_to_standard_error_until_the_level_silences_them(
    record, model, capsys, caplog
):
    record.guard.forecast(1, model=model)
    out, err = capsys.readouterr()
    assert not out
    assert err.count("xguard.forecast: 32 members") == len(caplog.records) == 1
    with caplog.at_level(logging.WARNING, "xguard"):
        record.guard.fit(steps=3, architecture=xguard.Architecture(2, 1, 2))
    assert capsys.readouterr() == ("", "")


def test_an_application_that_logs_to_the_console_sees_each_summary_once(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler(sys.stderr)])
    announce("headline", {})
    assert capsys.readouterr().err == "headline\n"


def test_the_cache_drops_what_was_used_longest_ago(cache, monkeypatch):
    monkeypatch.setattr(kept, "KEPT_BYTES", 25)
    for age, name in enumerate("abc"):
        kept.keep(64 * name, lambda path: path.write_bytes(10 * b"x"))
        os.utime(kept.find_kept(64 * name), (age, age))
    assert [name for name in "abc" if kept.find_kept(64 * name)] == ["b", "c"]
    assert kept.find_kept(f"../results/{64 * 'c'}") is None
    assert os.name != "posix" or not (cache / "results").stat().st_mode & 0o077
