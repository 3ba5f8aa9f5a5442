"""`#PBS` lines as they stand in real scripts."""

import pytest

from tests.support.shell import HOST
from torsion.daemon.own_user import own_account

USER, GROUP = own_account().user, own_account().group
R = "Resource_List."
# Each case has a header, the attributes that it must give, and a part of its warning, if any.
ACCEPTED = [
    ("#PBS -lwalltime=1:00:00 -qshort -joe -mae", {R + "walltime": "01:00:00", "queue": "short", "Join_Path": "oe", "Mail_Points": "ae"}),
    ("#PBS-l nodes=3", {R + "nodect": "3"}),
    ("#PBS-lselect=1", {R + "select": "1"}),
    ("\t #PBS\t-N\tx\t", {"Job_Name": "x"}),
    ("#PBS\u00a0-N\u00a0x", {"Job_Name": "x"}),
    ("#PBS -m ae -M a@example.org", {"Mail_Points": "ae", "Mail_Users": "a@example.org"}),
    (f"#PBS -W group_list={GROUP} -A g", {"group_list": GROUP, "Account_Name": "g"}),
    (f"#PBS -W group_list= {GROUP}", {"egroup": GROUP}),
    ("#PBS -q short # don't use -q batch", {"queue": "short"}),
    ("##PBS -N a\n# #PBS -N b\n###PBS -N c\n#PBS\n#$ -N d\n#MSUB -N e", {"Job_Name": "STDIN"}),
    ("#PBS \u2013l nodes=1:ppn=16", {R + "nodes": "1:ppn=16"}, "line 1: read the dash"),
    ("#PBS \udc96N \udc93x\udc94", {"Job_Name": "x"}, "line 1: read the dash"),
    ("#PBS -t 1\u20133", {"job_array_request": "1-3"}),
    ("#PBS -N x\r\n#PBS -j oe\r", {"Job_Name": "x", "Join_Path": "oe"}, "line ends"),
    ("\ufeff#PBS -N x", {"Job_Name": "x"}),
    ("# Jos\u00e9\n# Jos\udce9\n#PBS -N caf\u00e9", {"Job_Name": "caf\u00e9"}),
    ("<<<<<<< HEAD\n#PBS -N x", {"Job_Name": "STDIN"}, "line 2: directives after"),
    ("# c\n\n#! /bin/bash -l\n#PBS -N x", {"Job_Name": "x"}),
    ("#PBS -l walltime=10,\\\nmem=1gb", {R + "mem": "1gb"}),
    ("#PBS -l nodes=1:ppn=4,mem=12gb,walltime=03:00:00", {R + "nodes": "1:ppn=4", R + "mem": "12gb"}),
    ("#PBS -l nodes=1:ppn=8:gpus=1:fast", {R + "nodect": "1"}),
    ("#PBS -l nodes=1:fast:ppn=32:gpus=1:exclusive_process", {R + "nodect": "1"}),
    ("#PBS -l nodes=18:ppn=8+1:ppn=6", {R + "nodect": "19"}),
    ("#PBS -l nodes=n1.example.org:ppn=8+n2:ppn=8", {R + "nodect": "2"}),
    ("#PBS -l procs=24", {R + "procs": "24"}),
    ("#PBS -l ncpus=12", {R + "ncpus": "12"}),
    ("#PBS -l gpus=1", {R + "gpus": "1"}),
    ("#PBS -l nodes=1:ppn=1:mem=4096MB", {R + "nodect": "1"}),
    ("#PBS -l select=2:ncpus=48:mpiprocs=48:ompthreads=1:mem=32gb", {R + "nodect": "2"}),
    ("#PBS -l select=1:ncpus=8:ngpus=1:model=fast", {R + "nodect": "1"}),
    ("#PBS -l place=vscatter,select=4", {R + "place": "vscatter", R + "nodect": "4"}),
    ("#PBS -l place=free:excl", {"node_exclusive": "True"}),
    ("#PBS -l ngpus=1,jobfs=10GB,storage=a/b+c/d", {R + "jobfs": "10GB", R + "storage": "a/b+c/d"}),
    ("#PBS -l feature=fast,hostlist=^n1", {R + "feature": "fast", R + "hostlist": "^n1"}),
    ("#PBS -l mppwidth=24", {R + "procs": "24"}),
    ("#PBS -l size=64", {R + "procs": "64"}),
    ("#PBS -L tasks=2:lprocs=4:memory=1gb", {R + "select": "2:ncpus=4:mpiprocs=4:mem=1gb"}),
    ("#PBS -L tasks=1:usethreads", {R + "nodect": "1"}, "usethreads has no effect"),
    ("#PBS -l mem=24GB,vmem=90G,pmem=195312K", {R + "mem": "24gb", R + "vmem": "90gb", R + "pmem": "195312kb"}),
    ("#PBS -l mem=1.5TB", {R + "mem": "1536gb"}),
    ("#PBS -l mem=4GiB,vmem=010gb", {R + "mem": "4gb", R + "vmem": "10gb"}),
    ("#PBS -l mem=4000", {R + "mem": "4000b"}, "only 4000 bytes"),
    ("#PBS -l walltime=1800,cput=1000:00:00,pcput=24:0:0", {R + "walltime": "00:30:00", R + "cput": "1000:00:00", R + "pcput": "24:00:00"}),
    ("#PBS -l walltime=7:00:00:00,cput=1-00:00:00,pcput=2h", {R + "walltime": "168:00:00", R + "cput": "24:00:00", R + "pcput": "02:00:00"}),
    ("#PBS -l walltime = 10:00\n#PBS -l select = 1 : ncpus = 1", {R + "walltime": "00:10:00", R + "select": "1:ncpus=1"}),
    ("#PBS -l walltime=10\n#PBS -l walltime=30", {R + "walltime": "00:00:30"}),
    ("#PBS -t 1-5,10,21-25%2", {"job_array_request": "1-5,10,21-25%2", "slot_limit": "2"}),
    ("#PBS -t [1-100]", {"job_array_request": "[1-100]"}),
    ("#PBS -J 1-10000:1", {"job_array_request": "1-10000:1"}),
    ("#PBS -t 1-4 -i 2", {"job_array_request": "1-4"}, "-i has no effect"),
    ("#PBS -o nosuch/", {}, "there is no directory"),
    ("#PBS -o ${PBS_JOBNAME}.${PBS_JOBID}.out", {}),
    ("#PBS -e ${sample}.log", {}, "$sample is not passed to the job"),
    ("#PBS -o $(date).log", {}, "commands are not run"),
    ("#PBS -k eod", {"Keep_Files": "eod"}),
    ('#PBS -N "fit_1"', {"Job_Name": "fit_1"}),
    ("#PBS -N ${a}-${b}", {"Job_Name": "${a}-${b}"}, "line 1: -N ${a}-${b} is taken as it stands"),
    ("#PBS -M ${LOGNAME}@example.org", {"Mail_Users": "${LOGNAME}@example.org"}, "as it stands"),
    ("#PBS -n myname", {"node_exclusive": "True", "Job_Name": "STDIN"}, "ignored 'myname'"),
    ("#PBS -S /bin/sh -V", {"Shell_Path_List": "/bin/sh"}),
    (f"#PBS -q short@{HOST} -u {USER}", {"queue": "short", "User_List": USER}),
    ("#PBS -P proj", {"project": "proj", "euser": USER}),
    ("#PBS -W umask=022", {"umask": "18"}),
    ('#PBS -W x="NACCESSPOLICY:SINGLEJOB"', {"node_exclusive": "True", "x": "NACCESSPOLICY:SINGLEJOB"}),
    ("#PBS -W x=hostlist:n1,n2 -W x=GRES:gpu@1", {R + "hostlist": "n1+n2", R + "gres": "gpu@1"}),
    ("#PBS -m bea -r y -p -1 -E -f -K 9", {"Priority": "-1", "node_exclusive": "True", "fault_tolerant": "True", "kill_delay": "9"}),
    ("#PBS -m n -c none", {"Mail_Points": "n", "Checkpoint": "none"}),
    ("#PBS -c enabled,interval=10", {}, "cannot be checkpointed"),
    ("#PBS -a 203001020304.05", {"job_state": "W", "Execution_Time": "Wed Jan  2 03:04:05 2030"}),
    ("#PBS -X", {}, "-X has no effect without -I"),
]  # fmt: skip
REFUSED = [
    ("#PBS -q", 2, "requires an argument"),
    ("#PBS -q nosuch", 172, "Unknown queue"),
    ("#PBS -l nodes=1:ppn=CORES", 27, "'CORES'"),
    ("#PBS -l walltime=TIME", 168, "'TIME'"),
    ("#PBS -P <PROJECT>", 2, "'<PROJECT>'"),
    ("#PBS -l filesystems=home:scratch", 189, "extra_resc"),
    ("#PBS -l ddisk=10gb", 189, "ddisk"),
    ("#PBS -l gres=a:2b", 168, "'a:2b'"),
    ("#PBS -l mppdepth=4", 189, "nodes=N:ppn=N"),
    ("#PBS -l nice=-5", 168, "nice"),
    ("#PBS -l elapstim_req=6:00:00", 189, "elapstim_req"),
    ("#PBS -W x=TRL:2,4", 154, "x=TRL"),
    ("#PBS -W depend=afterok:", 2, "a job id is missing"),
    ("#PBS -W group_list=no-such-group", 199, "is not a member of group"),
    ("#PBS -t 5-1", 235, "backwards"),
    ("#PBS -j o", 2, "oe"),
    ('#PBS -N "my job"', 2, "white space"),
    ("#PBS -N caf\udce9", 2, "is not UTF-8"),
    ("#PBS -m z", 2, "illegal -m value"),
    ("#PBS -M -oQ/tmp", 2, "not a mail address"),
    ("#PBS -M a@example.org,|cat", 2, "not a mail address"),
    ("#PBS -p 5000", 2, "illegal -p value"),
    ("#PBS -a 99", 2, "illegal -a value"),
    ("#PBS -k x", 2, "illegal -k value"),
    ("#PBS -c sometimes", 2, "illegal -c value"),
    ("#PBS -T unlisted", 2, "job_types"),
    ("#PBS --custom x=1", 2, "--custom"),
]


@pytest.fixture
def site(site):
    """The large nodes have never connected, so they decide only what is feasible."""
    names = ",".join(["n1.example.org", *(f"n{number}" for number in range(2, 20))])
    site.qmgr(f"create node {names} np=48, gpus=1, properties=fast")
    site.qmgr("s s scheduling=f, extra_resc='jobfs,storage'; c q short enabled=t")
    return site


@pytest.mark.parametrize("case", ACCEPTED, ids=lambda case: ascii(case[0]))
def test_a_header_gives_what_its_author_expects(site, case):
    header, expected, *warning = case
    result = site.run("qsub", stdin=f"{header}\ntrue\n")
    assert result.returncode == 0, result.stderr
    if warning:
        assert warning[0] in result.stderr
    else:
        assert not result.stderr
    job = site.job(result.stdout.strip())
    assert {name: job.get(name) for name in expected} == expected


@pytest.mark.parametrize(("header", "code", "text"), REFUSED, ids=ascii)
def test_a_bad_header_is_refused_with_its_line(site, header, code, text):
    result = site.run("qsub", stdin=f"#!/bin/sh\n{header}\ntrue\n")
    assert (result.returncode, result.stdout) == (code, "")
    assert text in result.stderr
    assert "line 2 of the script" in result.stderr


def test_a_plus_that_was_meant_as_a_colon_is_explained(site):
    result = site.run("qsub", "-l", "nodes=1:ppn=12:gpus=1:fast+big", stdin="true")
    assert result.returncode == 190
    assert "`+` asks for another node" in result.stderr


def test_paths_are_where_their_authors_expect(site):
    def output_path(given):
        return site.job(site.qsub(f"#PBS -N x -o {given}\ntrue"))["Output_Path"].split(":", 1)[1]

    (site.work / "my logs").mkdir()
    assert output_path("'my logs'").startswith(f"{site.work}/my logs/x.o")
    assert output_path("$HOME/out") == f"{site.user_home}/out"
    assert output_path("localhost:${HOME}/out") == f"{site.user_home}/out"
    assert output_path("localhost:rel.out") == f"{site.work}/rel.out"
