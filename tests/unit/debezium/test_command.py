"""The command itself, and its page in the manual."""

import subprocess
import sys


def run(*arguments):
    command = [sys.executable, "-m", "walferry", "import-debezium", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_raw_output_has_no_quotes(samples):
    done = run(samples / "tenants.properties", "--raw")
    assert (done.returncode, done.stderr) == (0, "")
    assert "\nWALFERRY_HASH_COLUMNS=re:clinic_\\d+\\.patients\\.email\n" in done.stdout


def test_an_untranslated_option_gives_exit_2_beside_the_other_settings(samples):
    done = run(samples / "avro-unwrap.json")
    assert done.returncode == 2
    assert "plugin.name=wal2json" in done.stderr
    assert "\nWALFERRY_FORMAT=avro\n" in done.stdout
