"""`keyturn audit cache`: can a prompt be read back from the raw cache, with no key?"""
