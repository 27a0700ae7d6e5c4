from slimerl.cli import run

run()
