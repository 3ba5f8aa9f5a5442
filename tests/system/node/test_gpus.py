"""The GPUs that a personal cluster's node hands out."""

import pytest

from tests.support.gpus import MISMATCH, install_nvidia_smi, listing
from tests.support.shell import wait_until

SHOW = 'echo "[${CUDA_VISIBLE_DEVICES-unset}]"'


@pytest.fixture
def workstation(make_cluster, tmp_path):
    made = make_cluster()
    made.variables["PATH"] = f"{tmp_path / 'bin'}:{made.variables['PATH']}"
    return made


def test_a_daemon_hands_out_only_its_own_gpus_also_after_a_restart(workstation, tmp_path):
    install_nvidia_smi(tmp_path / "bin", listing(4))
    workstation.up("--slots", "4", env={"CUDA_VISIBLE_DEVICES": "2,3"})
    assert "gpus = 2" in workstation.ok("pbsnodes")
    workstation.start_gated("-l", "gpus=1", before=f"{SHOW} > first")
    assert (workstation.work / "first").read_text() == "[2]\n"
    elsewhere = {"CUDA_VISIBLE_DEVICES": "0"}
    assert (
        "keeps CUDA_VISIBLE_DEVICES=2,3" in workstation.run("torsion", "up", env=elsewhere).stderr
    )
    workstation.ok("torsion", "down")
    workstation.up()
    assert workstation.output_of(SHOW, "-V", env=elsewhere) == "[2,3]\n"
    output = workstation.output_of(f"{SHOW}; cat $PBS_GPUFILE", "-V", "-lgpus=1", env=elsewhere)
    assert output.startswith("[3]\n") and output.endswith("-gpu3\n")
    # The running job keeps its GPU when the daemon is given others.
    workstation.ok("torsion", "down")
    workstation.up(env={"CUDA_VISIBLE_DEVICES": "GPU-2b,GPU-3b,GPU-1b"})
    assert workstation.output_of(SHOW, "-l", "gpus=2") == "[1,3]\n"


def test_a_node_that_cannot_count_its_gpus_withdraws_and_returns_with_them(workstation, tmp_path):
    install_nvidia_smi(tmp_path / "bin", [MISMATCH], code=18)
    workstation.up()
    daemon, job = workstation.daemon("pbs_mom"), workstation.qsub("true")
    listed = workstation.ok("pbsnodes", "-ln")
    assert MISMATCH in listed and "... (see `pbsnodes " in listed
    assert "restart pbs_mom" in workstation.ok("pbsnodes") and "restart pbs_mom" not in listed
    assert "cannot count its GPUs" in workstation.job(job)["comment"]
    install_nvidia_smi(tmp_path / "bin", listing(2))
    wait_until(lambda: "gpus = 2" in workstation.ok("pbsnodes"))
    assert workstation.output_of(SHOW, "-l", "gpus=2") == "[0,1]\n"
    assert workstation.wait_for(job)["exit_status"] == "0"
    assert workstation.daemon("pbs_mom") == daemon


def test_doctor_and_qmgr_say_why_a_node_has_no_gpus(workstation):
    workstation.up(env={"CUDA_VISIBLE_DEVICES": "MIG-1234abcd"})

    def doctor():
        return " ".join(workstation.run("torsion", "doctor").stdout.split())

    wait_until(lambda: "names a MIG device, so it offers no GPUs" in doctor())
    name = workstation.ok("pbsnodes").split()[0]
    warning = workstation.run("qmgr", "-c", f"set node {name} gpus = 4").stderr
    assert f"{name} can offer only the 0 GPUs that its pbs_mom was given" in warning


def test_a_job_submitted_from_a_job_gets_its_own_values(cluster):
    cluster.qmgr(f"set node {cluster.ok('pbsnodes').split()[0]} gpus = 1")
    (cluster.work / "child").write_text(f"{SHOW}; echo ${{OMP_NUM_THREADS-unset}}\n")
    script = """cd $PBS_O_WORKDIR
        submit() { qsub -V -W block=true -o out "$@" child > /dev/null; echo $(cat out); }
        submit; submit -l select=1:ncpus=2
        export OMP_NUM_THREADS=7 CUDA_VISIBLE_DEVICES=
        submit; submit -l select=1:ncpus=2:ompthreads=3"""
    lines = cluster.output_of(script, "-l", "select=1:ngpus=1").splitlines()
    assert lines == ["[unset] unset", "[unset] 2", "[] 7", "[] 3"]
