from polyrail.testing.suite import suite

TestAcme = suite("acme")
