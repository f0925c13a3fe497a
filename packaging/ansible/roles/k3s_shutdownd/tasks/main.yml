- name: Install the package
  ansible.builtin.include_tasks: package.yml
  when: k3s_shutdownd_package | length > 0

- name: Look for the program
  ansible.builtin.stat:
    path: /usr/bin/k3s-shutdownd
  register: k3s_shutdownd_program

- name: Make sure that there is something to configure
  ansible.builtin.assert:
    that: k3s_shutdownd_program.stat.exists or k3s_shutdownd_package | length > 0
    fail_msg: k3s-shutdownd isn't installed; set k3s_shutdownd_package to its .deb or .rpm
    quiet: true

- name: Make the directory for the settings
  ansible.builtin.file:
    path: /etc/k3s-shutdownd/config.yaml.d
    state: directory
    mode: "0755"

- name: Write the settings
  ansible.builtin.copy:
    content: "# Written by Ansible.\n{{ k3s_shutdownd_config | to_nice_yaml }}"
    dest: /etc/k3s-shutdownd/config.yaml.d/50-ansible.yaml
    mode: "0600"  # A hook's command may hold a secret.
    validate: /usr/bin/k3s-shutdownd config validate %s
  diff: false
  notify: Reload k3s-shutdownd

- name: Run the daemon
  ansible.builtin.systemd:
    name: k3s-shutdownd
    enabled: true
    state: started
  when: k3s_shutdownd_program.stat.exists  # In check mode it may not be there yet.
