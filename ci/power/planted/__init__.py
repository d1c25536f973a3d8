"""Random one-line faults in real libraries, and who catches them: offcheck, or the library's own tests."""
