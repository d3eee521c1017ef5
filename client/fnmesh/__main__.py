from fnmesh.cli import main

main()
