def pytest_configure(config):
    config.addinivalue_line("markers", "slow: takes too long for every run of CI")
