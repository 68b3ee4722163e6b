"""What tests share: repositories, processes, a faulty network and manifests."""
