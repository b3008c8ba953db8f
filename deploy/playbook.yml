# Installs imprint-setup on each host, runs it, and prints the host's device and reason.
#
#   ansible-playbook -i hosts deploy/playbook.yml -e imprint_wheel=$PWD/dist/imprint_setup-0.4.0-py3-none-any.whl
#
# A host is `changed` only if the tool, the locks or packages changed, and `--check` makes a dry run. Add `--become` if
# the login user may not write to imprint_home.
#
#   imprint_wheel        The tool's wheel on the controller. Required.
#   imprint_home         Where the tool goes: /opt/imprint.
#   imprint_venv         The environment to set up: `venv` in that folder.
#   imprint_python       A Python 3.11 or later with `venv`: python3.
#   imprint_profile      That option: auto.
#   imprint_placement    That option: as saved.
#   imprint_fallback     That option: as saved.
#   imprint_locks        A folder of your own locks on the controller.
#   imprint_options      More options, such as ["--require-gpu"], which fails the hosts that end on the CPU.
#   imprint_environment  Variables for every step, such as PIP_INDEX_URL.
- name: Give each host a proven ONNX Runtime
  hosts: all
  gather_facts: false
  environment: "{{ imprint_environment | default({}) }}"
  vars:
    home: "{{ imprint_home | default('/opt/imprint') }}"
    locks: "{{ home ~ '/locks' if imprint_locks is defined else 'shipped' }}"
    report: "{{ run.stdout | from_json }}"

  tasks:
    - name: Copy the tool's wheel
      ansible.builtin.copy:
        src: "{{ imprint_wheel }}"
        dest: "{{ home }}/wheel/"
        mode: "0644"
      register: wheel

    # The stamp follows the wheel's content, since new locks can come under the same version.
    - name: Install the tool
      ansible.builtin.shell:
        cmd: >-
          cd {{ home | quote }} &&
          {{ imprint_python | default('python3') | quote }} -m venv --clear tool &&
          tool/bin/python -m pip install wheel/{{ imprint_wheel | basename | quote }} &&
          touch {{ stamp | quote }}
        creates: "{{ home }}/{{ stamp }}"
      vars:
        stamp: "tool/installed-{{ wheel.checksum | default('pending') }}"
      register: install

    - name: Copy the application's locks
      ansible.builtin.copy:
        src: "{{ imprint_locks }}/"
        dest: "{{ locks }}/"
        mode: "0644"
      when: imprint_locks is defined
      register: copied

    - name: Run imprint-setup
      ansible.builtin.command:
        argv: >-
          {{ [home ~ '/tool/bin/imprint-setup', '--json', '--locks', locks,
              '--venv', imprint_venv | default(home ~ '/venv'), '--profile', imprint_profile | default('auto')]
             + (['--placement', imprint_placement] if imprint_placement is defined else [])
             + (['--fallback', imprint_fallback] if imprint_fallback is defined else [])
             + imprint_options | default([]) + (['--dry-run'] if ansible_check_mode else []) }}
      check_mode: false
      when: not (ansible_check_mode and (install is changed or copied is changed))
      register: run
      changed_when: run.rc in [0, 3] and (report.changed or report.changes | length > 0)

    - name: Say where inference runs
      ansible.builtin.debug:
        msg: "{{ report.device or 'untested' }} ({{ report.reason.code }}): {{ report.reason.message }}"
      when: run is not skipped
