from treadle_tui.cli import main

main()
