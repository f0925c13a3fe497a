- name: Reboot the nodes one at a time, overriding no disruption budget
  hosts: "{{ k3s_shutdownd_hosts | default('all') }}"
  become: true
  serial: 1
  any_errors_fatal: true
  vars:
    seconds: "{{ k3s_shutdownd_reboot_seconds | default(1800) | int }}"
  tasks:
    - name: Wait for this node's turn, drain it and reboot
      ansible.builtin.reboot:
        reboot_command: k3s-shutdownd reboot --yes --timeout {{ seconds }}
        search_paths: [/usr/bin, /usr/local/bin]
        reboot_timeout: "{{ seconds }}"

    - name: Read the settings
      ansible.builtin.command: k3s-shutdownd config --json
      register: settings
      changed_when: false
      check_mode: false

    # The next node can't go while this one is out of service. Put your own inspection before this task.
    - name: Lift the cordon that stayCordoned has kept
      ansible.builtin.command: k3s-shutdownd resume --timeout {{ seconds }}
      when: (settings.stdout | from_json)["values"].stayCordoned
      changed_when: true

    - name: Wait until the node is back in service and its pods are ready
      ansible.builtin.command: k3s-shutdownd wait --pods --timeout {{ seconds }}
      changed_when: false
