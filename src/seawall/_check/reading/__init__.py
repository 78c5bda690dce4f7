"""From files on disk to syntax trees, settings, pinned versions and manifests."""
