# The long checks. Included by the Makefile.

.PHONY: stress sanitize sanitize-address sanitize-thread

STRESS := PYTHONPATH=tests $(BIN)/python -m stress

stress: build
	$(STRESS) threads simulated --operations 10_000_000
	$(STRESS) crowd simulated --operations 10_000_000
	$(STRESS) threads cuda --if-available
	$(STRESS) crowd cuda --if-available

sanitize: sanitize-address sanitize-thread

sanitize-address: build
	.ci/sanitize address $(BIN)/python -m pytest --capture=sys

sanitize-thread: build
	.ci/sanitize thread $(BIN)/python -m pytest --capture=sys -m "not gpu" -k "not crowd" tests/test_stress.py tests/engine/test_lock.py
