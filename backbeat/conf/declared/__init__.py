"""Every setting, by topic. The reference page is made from these classes."""
