# Installs Torsion on the group `nodes`, and joins them to the server. The server is the one host
# of the group `head`, where `torsion init` must have been run. Put the wheels in the directory
# `wheels` beside this file. The playbook does not upgrade an existing installation.
- name: Join Torsion's nodes to the cluster
  hosts: nodes
  become: true
  vars:
    prefix: /opt/torsion
  environment:
    PATH: "{{ prefix }}/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
  tasks:
    - name: Copy the wheels
      ansible.builtin.copy:
        src: wheels/
        dest: "{{ prefix }}/wheels/"
        mode: "0644"
        directory_mode: "0755"
    - name: Install the wheels
      ansible.builtin.shell:
        cmd: >-
          umask 022 && python3 -m venv {{ prefix }} &&
          {{ prefix }}/bin/pip install --no-index --find-links {{ prefix }}/wheels torsion
        creates: "{{ prefix }}/bin/torsion"
    - name: Put the commands on users' PATH
      ansible.builtin.copy:
        content: "PATH={{ prefix }}/bin:$PATH\n"
        dest: /etc/profile.d/torsion.sh
        mode: "0644"
    - name: See whether the node has joined
      ansible.builtin.stat:
        path: /var/spool/torsion/mom_priv/membership.json
      register: membership
    - name: Make a token that is valid for this node alone
      ansible.builtin.command: torsion token --role node --rejoin {{ inventory_hostname_short }}
      delegate_to: "{{ groups.head[0] }}"
      when: not membership.stat.exists
      register: token
      no_log: true
    - name: Join
      ansible.builtin.command:
        cmd: torsion join - --no-start --name {{ inventory_hostname_short }}
        stdin: "{{ token.stdout }}"
      when: not membership.stat.exists
      no_log: true
    - name: Start now, and at every boot
      ansible.builtin.command: torsion up --at-boot
      changed_when: not membership.stat.exists
