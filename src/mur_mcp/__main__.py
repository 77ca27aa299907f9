from mur_mcp.cli.entry import main

main()
