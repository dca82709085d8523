from sslwm.cli.app import main

main()
