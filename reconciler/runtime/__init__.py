"""What every outgoing connection shares: the choice of proxy, TLS, and HTTP sessions."""
