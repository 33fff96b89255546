from nomac.cli import run

run()
